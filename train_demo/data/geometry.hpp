// Which part of an image is used, and which way up.
#pragma once

#include <cstdint>
#include <span>

namespace train {

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

struct Box {
  int x = 0;
  int y = 0;
  int width = 0;
  int height = 0;

  bool operator==(const Box&) const = default;
};

// Leads from a place in the upright image to the stored one: mirror, then swap x and y.
struct Orientation {
  bool mirror_x = false;
  bool mirror_y = false;
  bool transpose = false;

  // From stored to upright, or back.
  Size turn(Size size) const { return transpose ? Size{size.height, size.width} : size; }
  Box stored(Box box, Size upright) const;
};

// `exif` starts at the TIFF header. If it is damaged or gives no orientation, the image is upright.
Orientation exif_orientation(std::span<const std::uint8_t> exif);

// Outputs of up to this side are cropped less, as their sources tend to be cropped tightly already.
constexpr int kSmallOutputSide = 64;

// With the output's proportions: 87.5% of the largest such box each way, or all of it for a small output.
Box central_crop(Size image, Size output);

// From 8% of the area, or 64% for a small output, and from 3/4 to 4/3 of the output's proportions.
Box random_crop(Size image, Size output, std::uint64_t bits);

}  // namespace train
