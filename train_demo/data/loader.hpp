// Batches from image files, decoded ahead of their use by a pool of threads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "train_demo/data/dataset.hpp"

namespace train {

constexpr std::int32_t kNoLabel = -1;

// One walk through some of the files. What an image looks like depends on its file, `seed` and `epoch`
// alone, and not on its place in the walk or on the threads.
struct Pass {
  std::vector<std::int32_t> order = {};  // Positions among the files.
  int batch = 0;                         // The last may be shorter.
  // In training, a random file stands in for an unreadable one. Otherwise that slot gets kNoLabel.
  bool training = false;
  bool augment = false;  // A random resized crop and flip, in place of the central crop.
  std::uint64_t seed = 0;
  std::int64_t epoch = 0;
};

struct UnreadableImage {
  std::filesystem::path path = {};
  std::string cause = {};  // A clause with no full stop, such as "it is empty".
};

class Loader {
 public:
  Loader(ImageFiles files, const ImageShape& shape, int threads);
  ~Loader();

  // Drops what is left of an earlier pass.
  void start(Pass pass);
  // The pass's next batch, valid until the next call of this or start(). It is empty after the last.
  const Images& next();
  // What the batches that were handed out have met since the last call. No file is ever listed twice.
  std::vector<UnreadableImage> take_unreadable();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// The central crop of one file, as a test batch would have it. Refuses a file that cannot be read.
Images read_image(const std::filesystem::path& path, const ImageShape& shape);

}  // namespace train
