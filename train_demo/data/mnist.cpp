#include "train_demo/data/mnist.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <string>
#include <system_error>

#include "train_demo/data/input_file.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

// The first word of a file: 0x08 for unsigned bytes, then the number of dimensions.
constexpr std::uint32_t kImagesMagic = 0x0803;
constexpr std::uint32_t kLabelsMagic = 0x0801;
constexpr std::uint32_t kMaxSide = 4096;
constexpr std::uint32_t kMaxCount = std::numeric_limits<std::int32_t>::max();
constexpr std::uint64_t kChunkBytes = 1 << 24;

fs::path locate(const fs::path& folder, const std::string& name) {
  std::error_code error;
  for (const fs::path& path : {folder / name, folder / (name + ".gz")}) {
    if (fs::exists(path, error)) return path;
    if (error) refuse("'", path.string(), "' cannot be reached: ", error.message(), ".");
  }
  refuse("The data folder '", folder.string(), "' has neither ", name, " nor ", name, ".gz.");
}

// Big-endian.
std::uint32_t read_word(InputFile& file) {
  std::array<std::uint8_t, 4> bytes{};
  if (file.read(bytes) < bytes.size()) refuse(file.name(), " is cut short within its header.");
  std::uint32_t word = 0;
  for (const std::uint8_t byte : bytes) word = word << 8U | byte;
  return word;
}

const char* contents_of(std::uint32_t magic) { return magic == kImagesMagic ? "images" : "labels"; }

// Reads the part of the header that images and labels share.
std::uint64_t read_count(InputFile& file, std::uint32_t wanted_magic) {
  const char* wanted = contents_of(wanted_magic);
  const std::uint32_t magic = read_word(file);
  if (magic != kImagesMagic && magic != kLabelsMagic) {
    refuse(file.name(), " is not a file of ", wanted, " in MNIST format.");
  }
  if (magic != wanted_magic) {
    refuse(file.name(), " holds ", contents_of(magic), ", not ", wanted, "; the files may be swapped.");
  }
  const std::uint32_t count = read_word(file);
  if (count == 0 || count > kMaxCount) {
    refuse("The header of ", file.name(), " gives ", count, " ", wanted, "; there must be from 1 to ",
           kMaxCount, ".");
  }
  return count;
}

ImageShape read_shape(InputFile& file) {
  const std::uint32_t height = read_word(file);
  const std::uint32_t width = read_word(file);
  if (std::min(height, width) == 0 || std::max(height, width) > kMaxSide) {
    refuse("The header of ", file.name(), " gives images of ", height, "x", width,
           " pixels; each side must be from 1 to ", kMaxSide, ".");
  }
  return {.height = static_cast<int>(height), .width = static_cast<int>(width)};
}

// Memory grows with the bytes that are really there, never with what a header claims.
std::vector<std::uint8_t> read_rest(InputFile& file, std::uint64_t size) {
  const auto cut_short = [&] {
    refuse(file.name(), " is cut short: it does not have the ", size,
           " bytes of data that its header gives.");
  };
  if (size > file.most_bytes()) cut_short();
  std::vector<std::uint8_t> bytes;
  while (bytes.size() < size) {
    const std::size_t more = std::min<std::uint64_t>(size - bytes.size(), kChunkBytes);
    bytes.resize(bytes.size() + more);
    if (file.read(std::span(bytes).last(more)) < more) cut_short();
  }
  // Reading on also makes zlib reach, and test, the checksum.
  std::array<std::uint8_t, 1> extra{};
  if (file.read(extra) != 0) {
    refuse(file.name(), " has trailing bytes after the ", size, " bytes of data that its header gives.");
  }
  return bytes;
}

struct Split {
  Images images;
  std::string images_name;
  std::string labels_name;
};

Split read_split(const fs::path& folder, const std::string& prefix) {
  InputFile images(locate(folder, prefix + "-images-idx3-ubyte"));
  InputFile labels(locate(folder, prefix + "-labels-idx1-ubyte"));
  const std::uint64_t count = read_count(images, kImagesMagic);
  const ImageShape shape = read_shape(images);
  std::vector<std::uint8_t> pixels = read_rest(images, count * shape.elements());
  const std::vector<std::uint8_t> bytes = read_rest(labels, read_count(labels, kLabelsMagic));
  if (bytes.size() != count) {
    refuse(images.name(), " has ", count, " images, but ", labels.name(), " has ", bytes.size(), " labels.");
  }
  return {{shape, std::move(pixels), {bytes.begin(), bytes.end()}}, images.name(), labels.name()};
}

template <class T>
bool all_equal(const std::vector<T>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to{}) == values.end();
}

}  // namespace

Dataset read_mnist(const fs::path& folder, std::int64_t batch) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    refuse("There is no data folder '", folder.string(), "'; give --data a folder of MNIST-format files.");
  }
  Split training = read_split(folder, "train");
  Split test = read_split(folder, "t10k");

  const ImageShape shape = training.images.shape;
  const ImageShape test_shape = test.images.shape;
  if (test_shape.height != shape.height || test_shape.width != shape.width) {
    refuse(test.images_name, " has images of ", test_shape.height, "x", test_shape.width, " pixels, but ",
           training.images_name, " has ", shape.height, "x", shape.width, ".");
  }
  if (all_equal(training.images.labels)) {
    refuse("All labels in ", training.labels_name, " are the same; training needs two classes or more.");
  }
  if (all_equal(training.images.pixels)) {
    refuse("All pixels in ", training.images_name, " are the same, so there is nothing to learn from.");
  }
  const int classes = std::ranges::max(training.images.labels) + 1;
  if (const int label = std::ranges::max(test.images.labels); label >= classes) {
    refuse(test.labels_name, " has the label ", label, ", but those in ", training.labels_name,
           " go only up to ", classes - 1, ".");
  }
  if (batch > training.images.count()) {
    refuse("A batch of ", batch, " is more than the ", training.images.count(), " images in ",
           training.images_name, "; give a smaller --batch.");
  }
  return {.training = std::move(training.images), .test = std::move(test.images), .classes = classes};
}

}  // namespace train
