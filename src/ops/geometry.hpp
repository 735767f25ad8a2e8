#pragma once

#include <cstdint>

#include "base/portable.hpp"
#include "twinfuse/tensor.hpp"

namespace twinfuse::core {

// The input is [n, h, w, c]. The rest matters to convolutions, pooling and resampling, whose output is [n, p,
// q, k].
struct Geometry {
  std::int64_t n = 1, h = 1, w = 1, c = 1, k = 1;
  int r = 1, s = 1;
  int stride_h = 1, stride_w = 1;
  int pad_top = 0, pad_bottom = 0, pad_left = 0, pad_right = 0;
  int dilation_h = 1, dilation_w = 1;
  std::int64_t groups = 1;

  TWINFUSE_PORTABLE std::int64_t p() const {
    return (h + pad_top + pad_bottom - std::int64_t{dilation_h} * (r - 1) - 1) / stride_h + 1;
  }
  TWINFUSE_PORTABLE std::int64_t q() const {
    return (w + pad_left + pad_right - std::int64_t{dilation_w} * (s - 1) - 1) / stride_w + 1;
  }
  TWINFUSE_PORTABLE std::int64_t rows() const { return n * h * w; }
  TWINFUSE_PORTABLE std::int64_t output_rows() const { return n * p() * q(); }
  // The input or the output alone, for ops that work on each channel.
  Geometry input() const { return {.n = n, .h = h, .w = w, .c = c}; }
  Geometry output() const { return {.n = n, .h = p(), .w = q(), .c = k}; }
  Shape input_shape() const { return {n, h, w, c}; }
  // Whether the convolution is a plain matrix product.
  bool is_pointwise() const {
    return r == 1 && s == 1 && stride_h == 1 && stride_w == 1 && groups == 1 && p() == h && q() == w;
  }
  bool is_linear() const { return is_pointwise() && h * w == 1; }
  bool is_depthwise() const { return groups > 1 && groups == c; }
  bool pads_unequally() const { return pad_top != pad_bottom || pad_left != pad_right; }
  bool operator==(const Geometry&) const = default;
};

// The max pool of a ResNet's stem, on that input.
inline Geometry stem_pool(const Geometry& input) {
  return {input.n, input.h, input.w, input.c, input.c, 3, 3, 2, 2, 1, 1, 1, 1};
}

}  // namespace twinfuse::core
