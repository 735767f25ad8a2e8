// [norm, activation +] depthwise convolution [+ statistics]. Each row of x is added to all rows of y that it
// is in, and the oldest of those is then complete.
#include "native/common/pivoted_sums.cuh"
#include "native/conv/depthwise/strips.cuh"

namespace twinfuse::native::depthwise {
namespace {

// The sums of one strip. A row is summed first, which keeps the f32 chains short.
template <class F>
class StripSums {
  using Y = Rows<F, F::kColumns>;

 public:
  __device__ __forceinline__ void add(const Y& y, const typename Y::Words& row) {
    constexpr int kMiddle = F::kColumns / 2;  // On a flat image the border is an outlier.
    if (count_ == 0) pivot_ = y.has_column(kMiddle) ? row[kMiddle] : row[0];
    count_ += y.columns();
    float2 own[F::kChannels] = {};
#pragma unroll
    for (int j = 0; j < F::kColumns; ++j) {
      const typename F::Word word = y.has_column(j) ? row[j] : pivot_;
#pragma unroll
      for (int i = 0; i < F::kChannels; ++i) {
        const float offset = word[i] - pivot_[i];
        own[i] = {own[i].x + offset, fmaf(offset, offset, own[i].y)};
      }
    }
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) sums_[i] = {sums_[i].x + own[i].x, sums_[i].y + own[i].y};
  }

  __device__ __forceinline__ void add_to(double2 (&totals)[F::kChannels]) const {
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) totals[i] += raw_sums(sums_[i], pivot_[i], count_);
  }

 private:
  typename F::Word pivot_ = {};
  float2 sums_[F::kChannels] = {};
  unsigned count_ = 0;
};

template <class F>
struct OpenRows {
  static constexpr int kReach = (F::kColumns - 1) * F::kStride + F::kSize;  // The columns of x.

  // `kPhase` is the row's place within the stride.
  template <int kPhase>
  __device__ __forceinline__ void add(const float (&row)[kReach * F::kChannels],
                                      const typename F::Filter& filter) {
#pragma unroll
    for (int j = 0; j < kReach; ++j) {
#pragma unroll
      for (int s = j % F::kStride; s < F::kSize; s += F::kStride) {
        const int column = (j - s) / F::kStride;
        if (j < s || column >= F::kColumns) continue;
#pragma unroll
        for (int r = kPhase; r < F::kSize; r += F::kStride) {
#pragma unroll
          for (int i = 0; i < F::kChannels; ++i) {
            float& sum = sums[r / F::kStride + kPhase][column][i];
            sum = fmaf(row[j * F::kChannels + i], filter[r][s][i], sum);
          }
        }
      }
    }
  }

  // Takes out the oldest row, and opens a new one.
  __device__ __forceinline__ void advance(typename F::Word (&oldest)[F::kColumns]) {
#pragma unroll
    for (int j = 0; j < F::kColumns; ++j) {
      oldest[j] = F::rounded(sums[F::kDepth - 1][j]);
#pragma unroll
      for (int age = F::kDepth - 1; age >= 0; --age) {
#pragma unroll
        for (int i = 0; i < F::kChannels; ++i) sums[age][j][i] = age > 0 ? sums[age - 1][j][i] : 0;
      }
    }
  }

  float sums[F::kDepth][F::kColumns][F::kChannels] = {};  // The newest first.
};

template <class F>
__global__ void __launch_bounds__(kBlockThreads, F::kResident)
    forward_kernel(const __grid_constant__ Strips strips, const __grid_constant__ Launch launch) {
  using X = Rows<F, OpenRows<F>::kReach>;
  using Y = Rows<F, F::kColumns>;
  const core::Op& op = launch.op;
  const core::Geometry& g = op.shape;
  const bool takes_statistics = op.epilogue.moments != core::Moments::kNone;
  double2 totals[F::kChannels] = {};
  if (strips.has_pack()) {
    typename F::Filter filter;
    load_filter<F>(launch, strips, filter);
    const auto scale = channel_values<F>(launch, Port::kScale, strips),
               bias = channel_values<F>(launch, Port::kBias, strips);
    strips.for_each<F::kColumns>([&](unsigned image, int top, int bottom, int left) {
      const X x(strips, image, g.h, g.w, left * F::kStride - g.pad_left);
      const Y y(strips, image, strips.layout.height, strips.layout.width, left);
      // A step is a row of x, or of its padding.
      const int first = top * F::kStride - g.pad_top, steps = (bottom - top - 1) * F::kStride + F::kSize,
                steps_in_x = min(steps, static_cast<int>(g.h) - first);
      int step = max(-first, 0);
      OpenRows<F> open;
      StripSums<F> statistics;
      const auto complete_row = [&] {
        typename Y::Words result;
        open.advance(result);
        if (step < F::kSize - 1) return;
        y.store(launch.args[Port::kY], top + (step - F::kSize + 1) / F::kStride, result);
        if (takes_statistics) statistics.add(y, result);
      };
      typename X::Words next = {};
      x.load(launch.args[Port::kX], first + step, next);
#pragma unroll 1
      for (; step < steps_in_x; ++step) {
        typename X::Values row;
        X::widen(next, row);
        if (step + 1 < steps_in_x) x.load(launch.args[Port::kX], first + step + 1, next);
        if (op.prologue.affine) x.apply_prologue(op.prologue.activation, scale, bias, row);
        if (step % F::kStride == 0) {
          open.template add<0>(row, filter);
          complete_row();
        } else {
          open.template add<F::kStride - 1>(row, filter);
        }
      }
#pragma unroll 1
      for (; step < steps; ++step) {
        if (step % F::kStride == 0) complete_row();
      }
      if (takes_statistics) statistics.add_to(totals);
    });
  }
  if (takes_statistics) store_block_sums(strips, totals, launch.workspace);
}

}  // namespace

void launch_forward(const Layout& layout, const Launch& launch) {
  const Strips strips(layout);
  with_form<false>(launch.op, [&](auto form) {
    start(launch, forward_kernel<decltype(form)>, strips.grid(), strips, launch);
  });
}

}  // namespace twinfuse::native::depthwise
