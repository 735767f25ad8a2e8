#include <png.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "train_demo/data/decoder.hpp"

namespace train {
namespace {

// Rewrites the row's start without its alpha, which follows each pixel's `channels`.
void lay_on_white(std::uint8_t* row, int width, int channels) {
  const std::uint8_t* pixel = row;
  for (int x = 0; x < width; ++x, pixel += channels + 1) {
    const int alpha = pixel[channels];
    for (int c = 0; c < channels; ++c) *row++ = (pixel[c] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
}

class PngDecoder final : public Decoder {
 public:
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  void read_header(std::span<const std::uint8_t> bytes) {
    unread_ = bytes;
    png_ = png_create_read_struct_2(PNG_LIBPNG_VER_STRING, this, escape, ignore_warning, this, allocate,
                                    nullptr);
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    guarded([&] {
      png_set_read_fn(png_, this, supply);
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // Ours give a better message.
      // Text and colour profiles are not used, and could inflate to any size.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                  reinterpret_cast<png_const_bytep>("eXIf"), 1);
      png_read_info(png_, info_);
    });
    check_image_size(png_get_image_width(png_, info_), png_get_image_height(png_, info_));
  }

  Size size() const override {
    return {static_cast<int>(png_get_image_width(png_, info_)),
            static_cast<int>(png_get_image_height(png_, info_))};
  }

  Orientation orientation() const override {
    png_bytep exif = nullptr;
    png_uint_32 bytes = 0;
    png_get_eXIf_1(png_, info_, &bytes, &exif);
    return exif_orientation({exif, bytes});
  }

  Bitmap decode(Box box, Size /*output*/) override {
    int passes = 0;
    guarded([&] {
      png_set_expand(png_);  // Palettes, depths below 8, and a transparent colour.
      png_set_scale_16(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const bool alpha = (png_get_color_type(png_, info_) & PNG_COLOR_MASK_ALPHA) != 0;
    const auto row_bytes = static_cast<std::int64_t>(png_get_rowbytes(png_, info_));
    Bitmap bitmap{.pixels = std::make_unique_for_overwrite<std::uint8_t[]>(box.height * row_bytes),
                  .row_bytes = row_bytes,
                  .channels = png_get_channels(png_, info_) - (alpha ? 1 : 0),
                  .x = {static_cast<double>(box.x), static_cast<double>(box.x + box.width)},
                  .y = {0, static_cast<double>(box.height)}};
    // The rows outside the box are read too, as damage shows only in the checksums that follow them.
    guarded([&] {
      for (int pass = 0; pass < passes; ++pass) {
        for (int y = -box.y; y < size().height - box.y; ++y) {
          png_read_row(png_, y >= 0 && y < box.height ? &bitmap.pixels[y * row_bytes] : nullptr, nullptr);
        }
      }
    });
    for (int y = 0; alpha && y < box.height; ++y) {
      lay_on_white(&bitmap.pixels[y * row_bytes], size().width, bitmap.channels);
    }
    return bitmap;
  }

 private:
  [[noreturn]] static void escape(png_structp png, png_const_charp message) {
    auto& kept = static_cast<PngDecoder*>(png_get_error_ptr(png))->message_;
    std::snprintf(kept.data(), kept.size(), "%s", message);
    png_longjmp(png, 1);
  }

  static void ignore_warning(png_structp /*png*/, png_const_charp /*message*/) {}

  // libpng tells of a lack of memory only in words, and that must not pass for a bad file.
  static png_voidp allocate(png_structp png, png_alloc_size_t bytes) {
    void* memory = std::malloc(bytes);
    if (memory == nullptr) static_cast<PngDecoder*>(png_get_mem_ptr(png))->out_of_memory_ = true;
    return memory;
  }

  static void supply(png_structp png, png_bytep to, std::size_t bytes) {
    auto* self = static_cast<PngDecoder*>(png_get_io_ptr(png));
    self->cut_short_ = bytes > self->unread_.size();
    if (self->cut_short_) png_longjmp(png, 1);
    std::copy_n(self->unread_.begin(), bytes, to);
    self->unread_ = self->unread_.subspan(bytes);
  }

  // An error jumps out of `calls`, so it must hold nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) throw_error();
    calls();
  }

  [[noreturn]] void throw_error() const {
    if (out_of_memory_) throw std::bad_alloc();
    if (cut_short_) throw BadImage("it is cut short");
    throw BadImage("libpng cannot decode it (", message_.data(), ")");
  }

  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::span<const std::uint8_t> unread_;
  std::array<char, 200> message_ = {};
  bool cut_short_ = false;
  bool out_of_memory_ = false;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::span<const std::uint8_t> bytes) {
  auto decoder = std::make_unique<PngDecoder>();
  decoder->read_header(bytes);
  return decoder;
}

}  // namespace train
