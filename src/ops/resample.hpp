// Average pooling, upsampling and zero padding are all y[p, q] = sum of weight(p, h) weight(q, w) x[h, w].
// Kernels and the definition share these weights; src/reference/ has its own.
#pragma once

#include <cmath>

#include "ops/geometry.hpp"

namespace twinfuse::core {

enum class Resampling {
  kSum,         // Of the window. A window of one pads with zeros.
  kMean,        // The padding counts, as far as there is as much before the axis.
  kMeanInside,  // It does not.
  // For these three the window is one, and the padding after the axis is what the size grows by.
  kNearest,
  kBilinear,
  kBilinearCorners,  // PyTorch's align_corners.
};

struct Range {
  int first, end;
};

struct ResampleAxis {
  Resampling method;
  int in, out, window, stride, pad;

  TWINFUSE_PORTABLE static ResampleAxis down(Resampling method, const Geometry& g) {
    return {method, static_cast<int>(g.h), static_cast<int>(g.p()), g.r, g.stride_h, g.pad_top};
  }
  TWINFUSE_PORTABLE static ResampleAxis across(Resampling method, const Geometry& g) {
    return {method, static_cast<int>(g.w), static_cast<int>(g.q()), g.s, g.stride_w, g.pad_left};
  }

  // The inputs that output p draws on.
  TWINFUSE_PORTABLE Range sources(int p) const {
    if (has_window()) return {greater(p * stride - pad, 0), lesser(p * stride - pad + window, in)};
    if (method == Resampling::kNearest) return {nearest(p), nearest(p) + 1};
    const std::int64_t at = position(p);
    const auto first = static_cast<int>(at / unit());
    return {first, first + (at == first * unit() ? 1 : 2)};
  }

  // The outputs that draw on input h.
  TWINFUSE_PORTABLE Range targets(int h) const {
    if (has_window())
      return {greater(h + pad - window + stride, 0) / stride, lesser((h + pad) / stride + 1, out)};
    const double ratio = static_cast<double>(out) / in;
    Range range{greater(static_cast<int>((h - 2) * ratio) - 1, 0),
                static_cast<int>(fmin((h + 3) * ratio + 2, static_cast<double>(out)))};
    while (range.first < range.end && weight<float>(range.first, h) == 0) ++range.first;
    while (range.first < range.end && weight<float>(range.end - 1, h) == 0) --range.end;
    return range;
  }

  // With a window, h has to be among sources(p).
  template <class T>
  TWINFUSE_PORTABLE T weight(int p, int h) const {
    const int start = p * stride - pad;
    switch (method) {
      case Resampling::kSum:
        return 1;
      case Resampling::kMean:
        return 1 / static_cast<T>(lesser(start + window, in + pad) - start);
      case Resampling::kMeanInside:
        return 1 / static_cast<T>(lesser(start + window, in) - greater(start, 0));
      case Resampling::kNearest:
        return nearest(p) == h ? 1 : 0;
      case Resampling::kBilinear:
      case Resampling::kBilinearCorners:
        break;
    }
    const std::int64_t apart = position(p) - h * unit(), share = unit() - (apart < 0 ? -apart : apart);
    return share > 0 ? static_cast<T>(share) / static_cast<T>(unit()) : 0;
  }

  TWINFUSE_PORTABLE bool has_window() const {
    return method == Resampling::kSum || method == Resampling::kMean || method == Resampling::kMeanInside;
  }

 private:
  TWINFUSE_PORTABLE static int lesser(int a, int b) { return a < b ? a : b; }
  TWINFUSE_PORTABLE static int greater(int a, int b) { return a > b ? a : b; }

  // In f32, as PyTorch has it, which now and then lands one below the exact quotient.
  TWINFUSE_PORTABLE int nearest(int p) const {
    const float scale = static_cast<float>(in) / static_cast<float>(out);
    return lesser(static_cast<int>(static_cast<float>(p) * scale), in - 1);
  }

  // Output p lies at position(p) / unit() of the input.
  TWINFUSE_PORTABLE std::int64_t unit() const {
    return method == Resampling::kBilinear ? 2 * std::int64_t{out} : greater(out - 1, 1);
  }
  TWINFUSE_PORTABLE std::int64_t position(std::int64_t p) const {
    if (method == Resampling::kBilinearCorners) return p * (in - 1);
    const std::int64_t at = (2 * p + 1) * in - out, last = (in - 1) * unit();
    return at < 0 ? 0 : at > last ? last : at;
  }
};

}  // namespace twinfuse::core
