// The input is a file of MNIST's format, plain or gzipped. A plain one is also tried gzipped, since mutations
// seldom keep a checksum right.
#include <zlib.h>

#include <algorithm>
#include <array>

#include "harness.hpp"
#include "train_demo/data/idx.hpp"
#include "train_demo/data/limits.hpp"

namespace twinfuse::test {
namespace {

std::string gzip(std::string plain) {
  constexpr int kSmallGzipWindow = 16 + 9;
  std::string packed(2 * plain.size() + 64, '\0');
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(plain.data()),
                  .avail_in = static_cast<uInt>(plain.size()),
                  .next_out = reinterpret_cast<Bytef*>(packed.data()),
                  .avail_out = static_cast<uInt>(packed.size())};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kSmallGzipWindow, 1, Z_DEFAULT_STRATEGY);
  expect(deflate(&stream, Z_FINISH) == Z_STREAM_END, "zlib compresses");
  deflateEnd(&stream);
  return packed.substr(0, stream.total_out);
}

// By zlib's own reader. Nothing if that finds damage.
std::optional<std::string> gunzip(const std::string& path) {
  gzFile file = gzopen(path.c_str(), "rb");
  std::string plain;
  std::array<char, 4096> chunk{};
  int count = 0;
  while ((count = gzread(file, chunk.data(), chunk.size())) > 0) plain.append(chunk.data(), count);
  return gzclose(file) == Z_OK && count == 0 ? std::optional(plain) : std::nullopt;
}

std::string encode(std::initializer_list<std::int64_t> extents, const auto& values) {
  std::string out{0, 0, 8, static_cast<char>(extents.size())};
  for (const std::int64_t extent : extents) {
    for (const int shift : {24, 16, 8, 0}) out += static_cast<char>(extent >> shift);
  }
  return out.append(values.begin(), values.end());
}

// The plain file that holds what the readers return. Nothing if both refuse.
std::optional<std::string> read_and_encode(const std::string& bytes) {
  const std::string path = scratch() / "in";
  scratch().write("in", bytes);
  const auto images = read_or_refusal([&] { return train::read_idx_images(path); }, path);
  const auto labels = read_or_refusal([&] { return train::read_idx_labels(path); }, path);
  expect(!images || !labels, "no file is both images and labels");
  if (labels) {
    expect(!labels->empty() && std::ranges::min(*labels) >= 0, "there are labels, and none is negative");
    return encode({std::ssize(*labels)}, *labels);
  }
  if (!images) return std::nullopt;
  const train::ImageShape& shape = images->shape;
  expect(!images->pixels.empty() && std::ssize(images->pixels) == images->count() * shape.elements(),
         "there are pixels for every image");
  expect(std::max(shape.height, shape.width) <= train::kMaxInputSide, "images are within the limit");
  return encode({images->count(), shape.height, shape.width}, images->pixels);
}

}  // namespace

void fuzz(const std::string& input) {
  const std::optional<std::string> read = read_and_encode(input);
  if (input.starts_with("\x1f\x8b")) {
    expect(!read || read == gunzip(scratch() / "in"), "a gzipped file gives what zlib finds in it");
    return;
  }
  expect(!read || read == input, "what was read encodes as the same file");
  const std::size_t half = input.size() / 2;
  expect(read_and_encode(gzip(input.substr(0, half)) + gzip(input.substr(half))) == read,
         "a file gives the same when gzipped in two members");
}

}  // namespace twinfuse::test
