#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "train_demo/data/geometry.hpp"

namespace train {

// In pixels, whose edges are at whole numbers.
struct Interval {
  double begin = 0;
  double end = 0;
};

// Decoded pixels, and the part of them that was asked for.
struct Bitmap {
  std::unique_ptr<std::uint8_t[]> pixels = {};
  std::int64_t row_bytes = 0;
  int channels = 0;  // 1 or 3.
  Interval x = {};
  Interval y = {};
};

// Returns [H, W, bitmap.channels]. The filter is a triangle that widens with the reduction, like Pillow's
// BILINEAR. It reads only pixels that the intervals touch.
std::vector<std::uint8_t> resize(const Bitmap& bitmap, Size output);

}  // namespace train
