#include "train_demo/data/idx.hpp"

#include <algorithm>
#include <array>

#include "train_demo/data/input_file.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

// The first word of a file: 0x08 for unsigned bytes, then the number of dimensions.
constexpr std::uint32_t kImagesMagic = 0x0803;
constexpr std::uint32_t kLabelsMagic = 0x0801;
constexpr std::uint64_t kGrowthBytes = 1 << 24;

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
  if (count == 0 || count > kMaxImageCount) {
    refuse("The header of ", file.name(), " gives ", count, " ", wanted, "; there must be from 1 to ",
           kMaxImageCount, ".");
  }
  return count;
}

ImageShape read_shape(InputFile& file) {
  const std::uint32_t height = read_word(file);
  const std::uint32_t width = read_word(file);
  if (std::min(height, width) == 0 || std::max(height, width) > kMaxInputSide) {
    refuse("The header of ", file.name(), " gives images of ", height, "x", width,
           " pixels; each side must be from 1 to ", kMaxInputSide, ".");
  }
  return {.height = static_cast<int>(height), .width = static_cast<int>(width)};
}

// Memory grows with the bytes that are really there, never with what a header claims.
std::vector<std::uint8_t> read_rest(InputFile& file, std::uint64_t size) {
  const auto cut_short = [&] {
    refuse(file.name(), " is cut short: it does not have the ", size,
           " bytes of data that its header gives.");
  };
  if (size > kMaxBytesInMemory) {
    refuse("The header of ", file.name(), " gives ", size, " bytes of data; the limit is ", kMaxBytesInMemory,
           ".");
  }
  if (size > file.most_bytes()) cut_short();
  std::vector<std::uint8_t> bytes;
  while (bytes.size() < size) {
    const std::size_t more = std::min<std::uint64_t>(size - bytes.size(), kGrowthBytes);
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

}  // namespace

Images read_idx_images(const std::filesystem::path& path) {
  InputFile file(path);
  const std::uint64_t count = read_count(file, kImagesMagic);
  const ImageShape shape = read_shape(file);
  return {.shape = shape,
          .pixels = read_rest(file, count * shape.elements()),
          .labels = std::vector<std::int32_t>(count)};
}

std::vector<std::int32_t> read_idx_labels(const std::filesystem::path& path) {
  InputFile file(path);
  const std::vector<std::uint8_t> bytes = read_rest(file, read_count(file, kLabelsMagic));
  return {bytes.begin(), bytes.end()};
}

}  // namespace train
