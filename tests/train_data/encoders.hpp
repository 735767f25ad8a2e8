// Writes every kind of JPEG and PNG file that the readers take.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "train_demo/data/images.hpp"

namespace train {

enum class PngType : std::uint8_t { kGrey = 0, kColour = 2, kPalette = 3, kGreyAlpha = 4, kColourAlpha = 6 };

struct PngOptions {
  PngType type = PngType::kColour;
  int depth = 8;  // A sample of 16 bits is two channels of the image, high byte first. Any other is one.
  bool interlaced = false;
  std::vector<std::uint8_t> palette = {};        // [colours, 3]
  std::vector<std::uint8_t> palette_alpha = {};  // [colours]
  int transparent_grey = -1;
  std::string exif = {};
};

std::string encode_png(const Images& image, const PngOptions& options);

// An image of four channels is written as it is, as CMYK or YCCK.
struct JpegOptions {
  int chroma_step = 1;  // 2 is 4:2:0.
  bool progressive = false;
  bool scan_per_coefficient = false;
  bool ycck = false;
  bool adobe_marker = true;  // For four channels.
  std::string exif = {};
};

// At the highest quality.
std::string encode_jpeg(const Images& image, const JpegOptions& options);

}  // namespace train
