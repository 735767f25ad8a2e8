// What a thread of a Resident kernel does with its sums of 16 rows. `Own` is its Part.
#pragma once

#include "native/common/channel_sums.cuh"
#include "native/common/long_sums.cuh"
#include "native/common/norm_input.cuh"
#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {

// Where a thread's channels of the result go.
template <class P>
class ResultRows {
 public:
  __device__ ResultRows(const Convolution& conv, int column)
      : first_(static_cast<P*>(conv.result.data) + conv.result.first * kInVector + column / P::kSize),
        pitch_(pinned(conv.result.pitch * kInVector)),
        count_(pinned(column < conv.columns ? conv.rows : 0)) {}

  __device__ bool has(int row) const { return row < count_; }
  __device__ void store(int row, const P& values) const { values.store(first_, row * pitch_); }

  // All lanes must call it. The warp's sums of these channels go to `to`.
  __device__ __forceinline__ void store_sums(const double2 (&sums)[P::kSize], double2* to) const {
    store_warp_sums<3>(sums, has(0) ? to : nullptr);
  }

 private:
  static constexpr unsigned kInVector = kVector / P::kSize;

  P* first_;
  unsigned pitch_;
  int count_;
};

// Stores a thread's results, and sums them for the statistics if the op has any.
template <class T, class Own>
class Results {
  using P = Pack<T, Own::kWidth>;

 public:
  __device__ Results(const Convolution& conv, const Launch& launch, int column)
      : rows_(conv, column), sums_(launch.op.epilogue.moments != core::Moments::kNone) {}

  __device__ __forceinline__ void add(int first_row, unsigned /*stage*/, const typename Own::Sums& sums) {
    P packs[Own::kRows];
#pragma unroll
    for (int i = 0; i < Own::kRows; ++i)
      packs[i] = P::of([&](int c) { return sums[i / 2][c / 2][c % 2 * 2 + i % 2]; });
    // The usual case has a copy of its own, in which nothing is selected.
    if (rows_.has(first_row + row(Own::kRows - 1))) {
      add(first_row, packs, Own::kRows);
    } else if (rows_.has(first_row)) {
      int count = 0;
#pragma unroll
      for (int i = 0; i < Own::kRows; ++i) count += int{rows_.has(first_row + row(i))};
      add(first_row, packs, count);
    }
  }

  __device__ __forceinline__ void end(double2* to) const {
    if (!sums_) return;
    double2 totals[Own::kWidth];
    statistics_.total(totals);
    rows_.store_sums(totals, to);
  }

 private:
  __device__ static constexpr int row(int i) { return i / 2 * 8 + i % 2; }

  __device__ __forceinline__ void add(int first_row, const P (&packs)[Own::kRows], int count) {
#pragma unroll
    for (int i = 0; i < Own::kRows; ++i) {
      if (i < count) rows_.store(first_row + row(i), packs[i]);
    }
    if (sums_) statistics_.add(packs, count);
  }

  ResultRows<P> rows_;
  bool sums_;
  LongSums<P> statistics_;
};

// In the place of Results: an activation's derivative and a norm's gradient sums.
template <class T, class Own>
class GatedResults {
  static constexpr int kWidth = Own::kWidth, kRows = Own::kRows;
  static_assert(Own::kTileRows == Resident::kWarpRows && kRows == 2);
  using P = Pack<T, kWidth>;
  using Wide = Pack<float, kWidth>;

 public:
  __device__ GatedResults(const Convolution& conv, const Launch& launch, int column)
      : activation_(launch.op.epilogue.activation),
        rows_(conv, column),
        column_(min(column, conv.columns - kWidth) - blockIdx.x * conv.tile_columns),
        norm_([&](Port port) {
          const void* const data = launch.args[port];
          return data != nullptr && column < conv.columns ? Wide::load(data, column / kWidth) : Wide{};
        }) {}

  __device__ __forceinline__ void add(int first_row, unsigned stage, const typename Own::Sums& sums) {
    P x[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const unsigned pack = stage / sizeof(uint4) + Own::Input::kSize +
                            swizzled<Own::X::kPacks>((first_row + i) % 16U, column_ / kVector);
      x[i] = P::load(&shared_memory<uint4>() + pack, column_ / kWidth % 2);
    }
    float centred[kRows * kWidth], u[kRows * kWidth], gradients[kRows * kWidth];
#pragma unroll
    for (int i = 0; i < kRows * kWidth; ++i) {
      const int row = i / kWidth, c = i % kWidth;
      centred[i] = norm_.centred(x[row][c], c);
      u[i] = norm_.normalized(x[row][c], c);
      gradients[i] = sums[0][c / 2][c % 2 * 2 + row];
    }
    if (activation_.function == Activation::kRelu) {  // The usual case is spared a table of jumps.
      chain_all({Activation::kRelu}, u, 0, gradients);
    } else {
      chain_all(activation_, u, 0, gradients);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!rows_.has(first_row + i)) break;
      const P stored = P::of([&](int c) { return gradients[i * kWidth + c]; });
      rows_.store(first_row + i, stored);
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        run_[c] = {run_[c].x + stored[c], fmaf(stored[c], centred[i * kWidth + c], run_[c].y)};
    }
    if (++tiles_ % kTilesInRun == 0) end_run();
  }

  __device__ __forceinline__ void end(double2* to) {
    end_run();
    rows_.store_sums(totals_, to);
  }

 private:
  static constexpr unsigned kTilesInRun = 32;  // A run is summed in f32, and the runs in f64.

  __device__ __forceinline__ void end_run() {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      totals_[c] = {totals_[c].x + run_[c].x, totals_[c].y + run_[c].y};
      run_[c] = {};
    }
  }

  const core::ActivationStage& activation_;
  ResultRows<P> rows_;
  unsigned column_;  // Within the tile.
  NormInput<kWidth> norm_;
  unsigned tiles_ = 0;
  float2 run_[kWidth] = {};
  double2 totals_[kWidth] = {};
};

}  // namespace twinfuse::native::pointwise
