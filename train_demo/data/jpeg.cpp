#include <algorithm>
#include <array>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <new>

// These need <cstdio> before them, and the second needs the first.
#include <jpeglib.h>

#include <jerror.h>

#include "train_demo/data/decoder.hpp"

namespace train {
namespace {

constexpr std::array<std::uint8_t, 2> kEndMarker{0xff, JPEG_EOI};
constexpr std::array<std::uint8_t, 6> kExifPrefix{'E', 'x', 'i', 'f', 0, 0};
constexpr int kTooManyScans = -1;  // Beside libjpeg's own message codes.

// Rewrites the row's start as RGB. Adobe's files, which are nearly all, store 255 for no ink.
void cmyk_to_rgb(std::uint8_t* row, std::size_t width, bool adobe) {
  const int invert = adobe ? 0 : 255;
  for (std::size_t x = 0; x < width; ++x) {
    const int white = row[4 * x + 3] ^ invert;
    for (int c = 0; c < 3; ++c) row[3 * x + c] = ((row[4 * x + c] ^ invert) * white + 127) / 255;
  }
}

class JpegDecoder final : public Decoder {
 public:
  ~JpegDecoder() override { jpeg_destroy_decompress(&info_); }

  void read_header(std::span<const std::uint8_t> bytes) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = &escape_;
    errors_.error_exit = escape;
    errors_.emit_message = escape_if_damaged;
    progress_.progress_monitor = limit_scans;
    guarded([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, bytes.data(), bytes.size());
      jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
      jpeg_read_header(&info_, TRUE);
    });
    check_image_size(info_.image_width, info_.image_height);
    // Decoding stops below the crop, so it would miss a cut further down. Phones append data after the end.
    const std::span rest = bytes.last(info_.src->bytes_in_buffer);
    if (!std::ranges::equal(bytes.last(kEndMarker.size()), kEndMarker) &&
        memmem(rest.data(), rest.size(), kEndMarker.data(), kEndMarker.size()) == nullptr) {
      throw BadImage("it is cut short");
    }
  }

  Size size() const override {
    return {static_cast<int>(info_.image_width), static_cast<int>(info_.image_height)};
  }

  Orientation orientation() const override {
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::span data(marker->data, marker->data_length);
      if (data.size() > kExifPrefix.size() &&
          std::ranges::equal(data.first(kExifPrefix.size()), kExifPrefix)) {
        return exif_orientation(data.subspan(kExifPrefix.size()));
      }
    }
    return {};
  }

  Bitmap decode(Box box, Size output) override {
    // The inverse DCT shrinks for nothing. Leaving the last halving to the filter keeps the result near its
    // own.
    int shrink = 8;
    while (shrink > 1 && (box.width < 2 * shrink * output.width || box.height < 2 * shrink * output.height)) {
      shrink /= 2;
    }
    info_.scale_num = 1;
    info_.scale_denom = shrink;
    const auto scaled = [&](int position) { return static_cast<double>(position) / shrink; };
    const auto top = static_cast<JDIMENSION>(box.y / shrink);
    const auto rows = static_cast<JDIMENSION>(std::ceil(scaled(box.y + box.height))) - top;
    // Colour is interpolated wrongly at the edges of a cropped row, so it gets a margin.
    constexpr int kMargin = 4;
    JDIMENSION left = std::max(box.x / shrink - kMargin, 0);
    const JDIMENSION right = (box.x + box.width) / shrink + 1 + kMargin;
    guarded([&] {
      jpeg_start_decompress(&info_);
      JDIMENSION width = std::min(right, info_.output_width) - left;
      jpeg_crop_scanline(&info_, &left, &width);  // Moves `left` to the start of a block.
      if (top > 0) jpeg_skip_scanlines(&info_, top);
    });
    const bool cmyk = info_.out_color_space == JCS_CMYK;
    if (!cmyk && info_.out_color_space != JCS_RGB && info_.out_color_space != JCS_GRAYSCALE) {
      throw BadImage("it has ", info_.num_components, " channels of an unknown kind");
    }

    const std::int64_t row_bytes = info_.output_width * info_.output_components;
    Bitmap bitmap{.pixels = std::make_unique_for_overwrite<std::uint8_t[]>(rows * row_bytes),
                  .row_bytes = row_bytes,
                  .channels = cmyk ? 3 : info_.output_components,
                  .x = {scaled(box.x) - left, scaled(box.x + box.width) - left},
                  .y = {scaled(box.y) - top, scaled(box.y + box.height) - top}};
    guarded([&] {
      for (JDIMENSION y = 0; y < rows; ++y) {
        JSAMPROW row = &bitmap.pixels[y * row_bytes];
        jpeg_read_scanlines(&info_, &row, 1);
        if (cmyk) cmyk_to_rgb(row, info_.output_width, info_.saw_Adobe_marker != 0);
      }
    });
    return bitmap;
  }

 private:
  [[noreturn]] static void escape(j_common_ptr info) {
    std::longjmp(*static_cast<std::jmp_buf*>(info->client_data), 1);
  }

  // After these warnings libjpeg would make pixels up. The others are about harmless oddities.
  static void escape_if_damaged(j_common_ptr info, int /*level*/) {
    const int code = info->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC) {
      escape(info);
    }
  }

  static void limit_scans(j_common_ptr info) {
    if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMaxJpegScans) return;
    info->err->msg_code = kTooManyScans;
    escape(info);
  }

  // An error jumps out of `calls`, so it must hold nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(escape_) != 0) throw_error();
    calls();
  }

  [[noreturn]] void throw_error() {
    if (errors_.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    if (errors_.msg_code == JWRN_JPEG_EOF) throw BadImage("it is cut short");
    if (errors_.msg_code == kTooManyScans) {
      throw BadImage("it has more than the limit of ", kMaxJpegScans, " progressive scans");
    }
    std::array<char, JMSG_LENGTH_MAX> message{};
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message.data());
    throw BadImage("libjpeg cannot decode it (", message.data(), ")");
  }

  jpeg_decompress_struct info_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {};
  std::jmp_buf escape_ = {};
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::span<const std::uint8_t> bytes) {
  auto decoder = std::make_unique<JpegDecoder>();
  decoder->read_header(bytes);
  return decoder;
}

}  // namespace train
