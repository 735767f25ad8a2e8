// Small data sets in MNIST format, and other helpers of the trainer's tests.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <string>
#include <vector>

#include "train_demo/data/images.hpp"
#include "twinfuse/error.hpp"

namespace train {

inline const std::string kTrainImages = "train-images-idx3-ubyte";
inline const std::string kTrainLabels = "train-labels-idx1-ubyte";
inline const std::string kTestImages = "t10k-images-idx3-ubyte";
inline const std::string kTestLabels = "t10k-labels-idx1-ubyte";

// Noisy 8x8 images in three classes that survive a flip and a shift: stripes across, stripes down, and
// checks.
Images patterns(std::int64_t count, std::uint64_t seed);

std::string header(const std::vector<std::uint32_t>& words);
std::string images_file(const Images& images);
std::string labels_file(const Images& images);
std::string gzipped(const std::string& contents);

Images one_of(const Images& images, std::int64_t index);

// One of `images`, grey or colour, as the contents of a file.
std::string png_file(const Images& images, std::int64_t index = 0);
std::string jpeg_file(const Images& images, std::int64_t index = 0);

// Removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  // Makes the folders on the way.
  void write(const std::string& name, const std::string& contents) const;
  std::string read(const std::string& name) const;
  void write_dataset(const Images& training, const Images& test) const;
  // As SUBFOLDER/LABEL/INDEX.png, with five digits in INDEX.
  void write_pngs(const std::string& subfolder, const Images& images) const;

 private:
  std::filesystem::path path_;
};

// Matches a function that is refused as bad input, with all of `parts` in the message.
template <class... Parts>
auto is_refused(const Parts&... parts) {
  return testing::Throws<twinfuse::Error>(
      testing::AllOf(testing::Property(&twinfuse::Error::code, twinfuse::ErrorCode::kInvalidArgument),
                     testing::ResultOf([](const twinfuse::Error& error) { return std::string(error.what()); },
                                       testing::HasSubstr(parts))...));
}

}  // namespace train
