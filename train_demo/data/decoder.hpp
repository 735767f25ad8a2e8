// What the decoders of JPEG and PNG have in common.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>

#include "train_demo/data/geometry.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/data/resize.hpp"
#include "train_demo/errors.hpp"

namespace train {

// The fault is the file's. The message is a clause, such as "it is empty".
class BadImage : public std::runtime_error {
 public:
  template <class... Parts>
  explicit BadImage(const char* start, const Parts&... parts) : std::runtime_error(text(start, parts...)) {}
};

// An image whose header has been read. Sizes and boxes are as stored, before any turning.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  virtual Size size() const = 0;
  virtual Orientation orientation() const = 0;
  // Can be called once. It may shrink `box` on the way, but not below twice `output`.
  virtual Bitmap decode(Box box, Size output) = 0;
};

// `bytes` must outlive the decoder.
std::unique_ptr<Decoder> open_jpeg(std::span<const std::uint8_t> bytes);
std::unique_ptr<Decoder> open_png(std::span<const std::uint8_t> bytes);

inline void check_image_size(std::int64_t width, std::int64_t height) {
  if (width > kMaxImageSide || height > kMaxImageSide || width * height > kMaxImagePixels) {
    throw BadImage("it has ", width, "x", height, " pixels, and the limits are ", kMaxImageSide,
                   " a side and ", kMaxImagePixels, " in all");
  }
}

}  // namespace train
