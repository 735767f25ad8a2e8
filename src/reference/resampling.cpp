// Resampling as a list of (output, input, weight) for each axis, and the shuffle.
#include <cmath>

#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
struct Tap {
  std::int64_t output, input;
  double weight;
};

namespace {

using enum core::Port;
using core::Resampling;

struct Axis {
  std::int64_t in, out, window, stride, pad;
};

void add_window(Resampling method, const Axis& axis, std::int64_t p, std::vector<Tap>& taps) {
  const std::int64_t start = p * axis.stride - axis.pad,
                     stop = std::min(start + axis.window, axis.in + axis.pad);
  const std::int64_t first = std::max<std::int64_t>(start, 0), end = std::min(stop, axis.in);
  const std::int64_t divisor = method == Resampling::kSum    ? 1
                               : method == Resampling::kMean ? stop - start
                                                             : end - first;
  for (std::int64_t h = first; h < end; ++h) taps.push_back({p, h, 1 / static_cast<double>(divisor)});
}

// At numerator / denominator of the input.
void add_between(const Axis& axis, std::int64_t p, std::int64_t numerator, std::int64_t denominator,
                 std::vector<Tap>& taps) {
  const std::int64_t left = numerator / denominator;
  const double share = left + 1 < axis.in
                           ? static_cast<double>(numerator % denominator) / static_cast<double>(denominator)
                           : 0;
  taps.push_back({p, left, 1 - share});
  if (share > 0) taps.push_back({p, left + 1, share});
}

std::vector<Tap> taps_of(Resampling method, const Axis& axis) {
  std::vector<Tap> taps;
  for (std::int64_t p = 0; p < axis.out; ++p) {
    switch (method) {
      case Resampling::kSum:
      case Resampling::kMean:
      case Resampling::kMeanInside:
        add_window(method, axis, p, taps);
        break;
      case Resampling::kNearest: {
        const float at = static_cast<float>(axis.in) / static_cast<float>(axis.out) * static_cast<float>(p);
        taps.push_back({p, std::min(static_cast<std::int64_t>(std::floor(at)), axis.in - 1), 1});
        break;
      }
      case Resampling::kBilinear:
        add_between(axis, p, std::max<std::int64_t>(axis.in * (2 * p + 1) - axis.out, 0), 2 * axis.out, taps);
        break;
      case Resampling::kBilinearCorners:
        add_between(axis, p, p * (axis.in - 1), std::max<std::int64_t>(axis.out - 1, 1), taps);
    }
  }
  return taps;
}

}  // namespace

template <class T>
void resample(const Call<T>& call) {
  const core::Op& op = call.op();
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == core::OpKind::kResample;
  const std::vector<Tap> down = taps_of(op.resampling, {g.h, g.p(), g.r, g.stride_h, g.pad_top});
  const std::vector<Tap> across = taps_of(op.resampling, {g.w, g.q(), g.s, g.stride_w, g.pad_left});
  const std::int64_t input_size = g.h * g.w * g.c, output_size = g.p() * g.q() * g.c;
  parallel_for(g.n, [&](std::int64_t n) {
    const T* const from = forward ? call[kX] + n * input_size : call[kDy] + n * output_size;
    std::vector<double> sums(forward ? output_size : input_size);
    for (const Tap& row : down) {
      for (const Tap& column : across) {
        const std::int64_t input = (row.input * g.w + column.input) * g.c,
                           output = (row.output * g.q() + column.output) * g.c;
        const double weight = op.epilogue.alpha * row.weight * column.weight;
        for (std::int64_t c = 0; c < g.c; ++c)
          sums[(forward ? output : input) + c] += weight * from[(forward ? input : output) + c];
      }
    }
    std::ranges::copy(sums, forward ? call[kY] + n * output_size : call[kDx] + n * input_size);
  });
}

template <class T>
void shuffle(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  for_each_element(g,
                   [x = call[kX], y = call[kY], groups = g.groups, size = g.c / g.groups](
                       std::int64_t i, std::int64_t c) { y[i - c + c % size * groups + c / size] = x[i]; });
}

TWINFUSE_INSTANTIATE(resample);
TWINFUSE_INSTANTIATE(shuffle);

}  // namespace twinfuse::reference
