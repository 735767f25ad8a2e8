// Batch norm, ReLU and max pooling as one op, in both directions. A thread takes eight channels of one
// pooled pixel at a time, and works on pairs of them wherever that is exact.
#include "native/common/channel_sums.cuh"
#include "native/common/coefficients.cuh"
#include "native/common/norm_input.cuh"
#include "native/stem/kernels.hpp"

namespace twinfuse::native {
namespace stem {
namespace {

struct Position {
  int image, row, column;
};

// A Sweep over the pooled tensor, and the geometry in 32 bits.
struct PooledSweep : Sweep {
  int h, w, p, q;

  // Calls use(position, index of the pooled Pack) for each of this thread's pixels.
  template <class Use>
  __device__ void for_each(const Use& use) const {
#pragma unroll 1
    for (unsigned step = first(); step < rows; step += stride()) {
      const unsigned pixel = row(step);
      const unsigned line = pixel / q, image = line / p;
      use(Position{static_cast<int>(image), static_cast<int>(line - image * p),
                   static_cast<int>(pixel - line * q)},
          pixel * packs + pack());
    }
  }

  __device__ unsigned input_index(int image, int row, int column) const {
    return ((image * h + row) * w + column) * packs + pack();
  }
};

// Returns how many blocks share each channel.
unsigned launch_pooled(void (*kernel)(PooledSweep, Launch), Direction direction, const Launch& launch) {
  const core::Geometry& g = launch.op.shape;
  const PooledSweep sweep{sweep_over(g.output(), kVector, direction), static_cast<int>(g.h),
                          static_cast<int>(g.w), static_cast<int>(g.p()), static_cast<int>(g.q())};
  return launch_sweep(kernel, sweep, launch);
}

// The first maximum of x * sign, or the last NaN, in each channel of a pair.
struct Maximum {
  unsigned value, tap;

  template <class T>
  __device__ void take(unsigned x, unsigned sign, unsigned x_tap, bool first) {
#if __CUDA_ARCH__ >= 800
    const Pair<T> fresh = __hmul2(as_pair<T>(x), as_pair<T>(sign)), old = as_pair<T>(value);
    const unsigned wins = first ? ~0U : __hgt2_mask(fresh, old) | __hneu2_mask(fresh, fresh);
    value = as_bits(first ? fresh : __hmax2_nan(fresh, old));
    tap = (x_tap & wins) | (tap & ~wins);
#else
    __trap();
#endif
  }
};

// The activation rises with x * sign(scale), so only the winner needs activating.
template <class T>
__global__ void __launch_bounds__(gpu::kThreads, 3) pool_kernel(PooledSweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const core::Geometry& g = launch.op.shape;
  const auto channel_value = [&](Port port, int i) {
    const unsigned c = sweep.pack() * kVector + i;
    return launch.op.half_scale ? __half2float(launch.args.as<__half>(port)[c])
                                : launch.args.as<float>(port)[c];
  };
  float scale[kVector], bias[kVector];
  unsigned signs[kPairs];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    scale[i] = channel_value(Port::kScale, i);
    bias[i] = channel_value(Port::kBias, i);
  }
  const auto sign = [&](int i) { return scale[i] == 0 ? 0.0F : copysignf(1, scale[i]); };
#pragma unroll
  for (int j = 0; j < kPairs; ++j) signs[j] = narrow<T>(sign(2 * j), sign(2 * j + 1));

  sweep.for_each([&](const Position& at, unsigned index) {
    constexpr int kTaps = kStemWindow * kStemWindow;
    const int top = at.row * g.stride_h - g.pad_top, left = at.column * g.stride_w - g.pad_left;
    // A tap outside the image or the window repeats the nearest one inside, which changes nothing.
    const auto row = [&](int i) { return max(min(top + min(i / kStemWindow, g.r - 1), sweep.h - 1), 0); };
    const auto column = [&](int i) { return max(min(left + min(i % kStemWindow, g.s - 1), sweep.w - 1), 0); };
    Pairs x[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      x[i] = Pairs::load(launch.args[Port::kX], sweep.input_index(at.image, row(i), column(i)));
    }
    issue_loads();
    Maximum best[kPairs] = {};
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const unsigned tap = ((row(i) - top) * g.s + column(i) - left) * 0x10001U;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) best[j].take<T>(x[i].values[j], signs[j], tap, i == 0);
    }
    const auto activated = [&](float winner, int i) {
      const float value = fmaf(winner, fabsf(scale[i]), bias[i]);
      return value <= 0 ? 0 : value;
    };
    Pairs y;
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
      const float2 winners = widen<T>(best[j].value);
      y.values[j] = narrow<T>(activated(winners.x, 2 * j), activated(winners.y, 2 * j + 1));
    }
    y.store(launch.args[Port::kY], index);
    launch.args.as<uint2>(Port::kArgmax)[index] = {__byte_perm(best[0].tap, best[1].tap, 0x6420),
                                                   __byte_perm(best[2].tap, best[3].tap, 0x6420)};
  });
}

// With 3x3 windows, stride 2 and padding 1, the 2x2 pixels from (2 * row, 2 * column) on get their gradient
// from the 2x2 windows from (row, column) on. Both are numbered in reading order.
template <class T>
class PixelQuad {
 public:
  __device__ PixelQuad(const PooledSweep& sweep, const core::Args& args, const Position& at,
                       unsigned pooled) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * at.row + i / 2, column = 2 * at.column + i % 2;
      inside_[i] = i == 0 || (row < sweep.h && column < sweep.w);
      index_[i] = sweep.input_index(at.image, min(row, sweep.h - 1), min(column, sweep.w - 1));
      x_[i] = Pairs::load(args[Port::kX], index_[i]);
      const bool exists = i == 0 || (at.row + i / 2 < sweep.p && at.column + i % 2 < sweep.q);
      const unsigned window = pooled + (exists ? (i / 2 * sweep.q + i % 2) * sweep.packs : 0);
      dy_[i] = Pairs::load(args[Port::kDy], window);
      argmax_[i] = exists ? args.as<uint2>(Port::kArgmax)[window] : uint2{~0U, ~0U};
    }
    issue_loads();
  }

  __device__ bool inside(int pixel) const { return inside_[pixel]; }
  __device__ unsigned index(int pixel) const { return index_[pixel]; }
  __device__ float2 x(int pixel, int j) const { return widen<T>(x_[pixel].values[j]); }

  // Rounded to T once, as kMaxPoolGrad would store it.
  __device__ float2 gradient(int pixel, int j) const {
    if (pixel == 0) return widen<T>(share(0, 4, j));
    if (pixel == 1) return rounded_sum(share(0, 5, j), share(1, 3, j));
    if (pixel == 2) return rounded_sum(share(0, 7, j), share(2, 1, j));
    const float2 a = widen<T>(share(0, 8, j)), b = widen<T>(share(1, 6, j));
    const float2 c = widen<T>(share(2, 2, j)), d = widen<T>(share(3, 0, j));
    return widen<T>(narrow<T>(a.x + b.x + c.x + d.x, a.y + b.y + c.y + d.y));
  }

 private:
  __device__ static float2 rounded_sum(unsigned a, unsigned b) {
#if __CUDA_ARCH__ >= 800
    return widen<T>(as_bits(__hadd2(as_pair<T>(a), as_pair<T>(b))));
#else
    __trap();
    return {};
#endif
  }

  // The window's dy where its argmax is `tap`. The bytes are compared two at a time, as halves just above 1.
  __device__ unsigned share(int window, unsigned tap, int j) const {
    const unsigned bytes = j < 2 ? argmax_[window].x : argmax_[window].y;
    const unsigned taps = __byte_perm(bytes, 0x3c, j % 2 == 0 ? 0x4140 : 0x4342);
    const unsigned chosen = __heq2_mask(as_pair<__half>(taps), as_pair<__half>((0x3c00 + tap) * 0x10001U));
    return dy_[window].values[j] & chosen;
  }

  Pairs x_[4], dy_[4];
  uint2 argmax_[4];
  unsigned index_[4];
  bool inside_[4];
};

using Norm = NormInput<kVector>;

__device__ Norm norm_of(const core::Args& args, unsigned pack) {
  return Norm([&](Port port) {
    return Norm::Wide::of([&](int i) { return args.as<float>(port)[pack * kVector + i]; });
  });
}

__device__ float gated(const Norm& norm, int i, float gradient, float x) {
  return norm.normalized(x, i) <= 0 ? 0 : gradient;
}

template <class T>
__global__ void __launch_bounds__(gpu::kThreads, 2) sums_kernel(PooledSweep sweep, Launch launch) {
  float first[kVector] = {}, second[kVector] = {};
  if (sweep.active()) {
    const Norm norm = norm_of(launch.args, sweep.pack());
    const auto add = [&](int i, float gradient, float x, bool inside) {
      const float g = inside ? gated(norm, i, gradient, x) : 0;
      first[i] += g;
      second[i] = fmaf(g, norm.centred(x, i), second[i]);
    };
    sweep.for_each([&](const Position& at, unsigned index) {
      const PixelQuad<T> quad(sweep, launch.args, at, index);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
#pragma unroll
        for (int pixel = 0; pixel < 4; ++pixel) {
          const float2 gradient = quad.gradient(pixel, j), x = quad.x(pixel, j);
          add(2 * j, gradient.x, x.x, quad.inside(pixel));
          add(2 * j + 1, gradient.y, x.y, quad.inside(pixel));
        }
      }
    });
  }
  store_block_sums(sweep, first, second, launch.workspace);
}

template <class T>
__global__ void __launch_bounds__(gpu::kThreads, 2) apply_kernel(PooledSweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const auto rows = static_cast<float>(launch.op.shape.rows());
  const Norm norm = norm_of(launch.args, sweep.pack());
  Coefficients each[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const unsigned c = sweep.pack() * kVector + i;
    const auto value = [&](Port port) { return launch.args.as<float>(port)[c]; };
    each[i] = coefficients(value(Port::kGamma), value(Port::kMean), value(Port::kInvStd),
                           value(Port::kDGamma), value(Port::kDBeta), rows);
  }
  const auto result = [&](int i, float gradient, float x) {
    return fmaf(gated(norm, i, gradient, x), norm.scale(i), fmaf(x, each[i].x, each[i].constant));
  };
  sweep.for_each([&](const Position& at, unsigned index) {
    const PixelQuad<T> quad(sweep, launch.args, at, index);
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      Pairs dx;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float2 gradient = quad.gradient(pixel, j), x = quad.x(pixel, j);
        dx.values[j] = narrow<T>(result(2 * j, gradient.x, x.x), result(2 * j + 1, gradient.y, x.y));
      }
      if (quad.inside(pixel)) dx.store(launch.args[Port::kDx], quad.index(pixel));
    }
  });
}

}  // namespace
}  // namespace stem

void launch_stem_pool(const Launch& launch) {
  using namespace stem;
  const bool half = launch.op.dtype == DType::kF16;
  launch_pooled(half ? pool_kernel<__half> : pool_kernel<__nv_bfloat16>, Direction::kReverse, launch);
}

void launch_stem_pool_gradient(const Launch& launch) {
  using namespace stem;
  const bool half = launch.op.dtype == DType::kF16;
  finish_gradient_sums(launch, launch_pooled(half ? sums_kernel<__half> : sums_kernel<__nv_bfloat16>,
                                             Direction::kReverse, launch));
  if (launch.op.kind == core::OpKind::kBnSums) return;
  launch_pooled(half ? apply_kernel<__half> : apply_kernel<__nv_bfloat16>, Direction::kForward, launch);
}

}  // namespace twinfuse::native
