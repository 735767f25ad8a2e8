// What a thread of a Resident kernel does with its sums of 16 rows. `Own` is its Part.
#pragma once

#include "native/common/channel_sums.cuh"
#include "native/common/pivoted_sums.cuh"
#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {

// Stores a thread's results, and sums them for the statistics if the op has any.
template <class T, class Own>
class Results {
  using P = Pack<T, Own::kWidth>;

 public:
  __device__ Results(const Convolution& conv, const Launch& launch, int column)
      : first_(static_cast<P*>(conv.result.data) + conv.result.first * kInVector + column / Own::kWidth),
        pitch_(pinned(conv.result.pitch * kInVector)),
        rows_(pinned(column < conv.columns ? conv.rows : 0)),
        sums_(launch.op.epilogue.moments != core::Moments::kNone) {}

  __device__ __forceinline__ void add(int first_row, unsigned /*stage*/, const typename Own::Sums& sums) {
    P packs[Own::kRows];
#pragma unroll
    for (int i = 0; i < Own::kRows; ++i)
      packs[i] = P::of([&](int c) { return sums[i / 2][c / 2][c % 2 * 2 + i % 2]; });
    // The usual case has a copy of its own, in which nothing is selected.
    if (first_row + row(Own::kRows - 1) < rows_) {
      add(first_row, packs, Own::kRows);
    } else if (first_row < rows_) {
      int count = 0;
#pragma unroll
      for (int i = 0; i < Own::kRows; ++i) count += int{first_row + row(i) < rows_};
      add(first_row, packs, count);
    }
  }

  // All lanes must call it. The warp's sums of these channels go to `to`.
  __device__ __forceinline__ void end(double2* to) const {
    if (!sums_) return;
    double2 totals[Own::kWidth];
    statistics_.total(totals);
    store_warp_sums<3>(totals, rows_ > 0 ? to : nullptr);
  }

 private:
  static constexpr unsigned kInVector = kVector / Own::kWidth;

  __device__ static constexpr int row(int i) { return i / 2 * 8 + i % 2; }

  __device__ __forceinline__ void add(int first_row, const P (&packs)[Own::kRows], int count) {
#pragma unroll
    for (int i = 0; i < Own::kRows; ++i) {
      if (i < count) packs[i].store(first_, (first_row + row(i)) * pitch_);
    }
    if (sums_) statistics_.add(packs, count);
  }

  P* first_;
  unsigned pitch_;
  int rows_;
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
      : conv_(conv),
        launch_(launch),
        pack_(min(column, conv.columns - kWidth) / kWidth),
        rows_(pinned(column < conv.columns ? conv.rows : 0)) {
    const Wide gamma = constants(Port::kGamma), invstd = constants(Port::kInvStd);
    scale_ = Wide::of([&](int c) { return gamma[c] * invstd[c]; });
  }

  __device__ __forceinline__ void add(int first_row, unsigned stage, const typename Own::Sums& sums) {
    const unsigned column = pack_ * kWidth - blockIdx.x * conv_.tile_columns;
    P x[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const unsigned pack = stage / sizeof(uint4) + Own::Input::kSize +
                            swizzled<Own::X::kPacks>((first_row + i) % 16U, column / kVector);
      x[i] = P::load(&shared_memory<uint4>() + pack, column / kWidth % 2);
    }
    float centred[kRows * kWidth], u[kRows * kWidth], gradients[kRows * kWidth];
#pragma unroll
    for (int i = 0; i < kRows * kWidth; ++i) {
      const int row = i / kWidth, c = i % kWidth;
      centred[i] = x[row][c] - mean_[c];
      u[i] = fmaf(centred[i], scale_[c], beta_[c]);
      gradients[i] = sums[0][c / 2][c % 2 * 2 + row];
    }
    const core::ActivationStage& activation = launch_.op.epilogue.activation;
    if (activation.function == Activation::kRelu) {  // The usual case is spared a table of jumps.
      chain_all({Activation::kRelu}, u, 0, gradients);
    } else {
      chain_all(activation, u, 0, gradients);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first_row + i >= rows_) break;
      const P stored = P::of([&](int c) { return gradients[i * kWidth + c]; });
      stored.store(conv_.result.data, conv_.result.at(first_row + i, 0) * (kVector / kWidth) + pack_);
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        run_[c] = {run_[c].x + stored[c], fmaf(stored[c], centred[i * kWidth + c], run_[c].y)};
    }
    if (++tiles_ % kTilesInRun == 0) end_run();
  }

  __device__ __forceinline__ void end(double2* to) {
    end_run();
    store_warp_sums<3>(totals_, rows_ > 0 ? to : nullptr);
  }

 private:
  static constexpr unsigned kTilesInRun = 32;  // A run is summed in f32, and the runs in f64.

  __device__ Wide constants(Port port) const {
    return launch_.args[port] != nullptr ? Wide::load(launch_.args[port], pack_) : Wide{};
  }

  __device__ __forceinline__ void end_run() {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      totals_[c] = {totals_[c].x + run_[c].x, totals_[c].y + run_[c].y};
      run_[c] = {};
    }
  }

  const Convolution& conv_;
  const Launch& launch_;
  int pack_, rows_;
  unsigned tiles_ = 0;
  Wide mean_ = constants(Port::kMean), beta_ = constants(Port::kBeta), scale_;
  float2 run_[kWidth] = {};
  double2 totals_[kWidth] = {};
};

}  // namespace twinfuse::native::pointwise
