// A folder of training data, in whichever format it has.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "train_demo/data/images.hpp"

namespace train {

// The names and labels of image files, which are decoded anew each time they are used. Copies share them.
class ImageFiles {
 public:
  struct Index;
  explicit ImageFiles(std::shared_ptr<const Index> index) : index_(std::move(index)) {}

  std::int64_t count() const;
  const Index& index() const { return *index_; }

 private:
  std::shared_ptr<const Index> index_;
};

using Split = std::variant<Images, ImageFiles>;

std::int64_t count_of(const Split& split);

struct Dataset {
  std::string description = {};  // For the user: the format, and where the test split is from.
  Split training = {};
  Split test = {};
  ImageShape shape = {};
  std::vector<std::string> classes = {};  // Names in valid UTF-8, by label.
  Normalization normalization = {};
  // Differs between data sets and splits that would train differently, and not when the folder moves.
  std::uint64_t fingerprint = 0;
  bool held_out = false;                   // The test split is a seeded part of a set that has none.
  std::vector<std::string> warnings = {};  // Sentences on what may not be as the user meant it.
};

struct DataOptions {
  std::filesystem::path folder = {};
  int image_size = 0;           // Pixels a side, for image files. Zero lets the files decide.
  int channels = 0;             // 1 or 3 converts between grey and colour. Zero keeps the format's own.
  std::uint64_t seed = 0;       // Picks the test split where the folder has none.
  ImageShape model_shape = {};  // If set, it takes the place of `image_size`, and need not be square.
};

// Refuses, naming the file, whatever cannot be trained on.
Dataset open_dataset(const DataOptions& options);

}  // namespace train
