// What a thread does with its two Packs of a finished line, before they are stored. With kHasOther, finish()
// also gets its Packs of the tensor other(). With kShort, each plane of the target has a copy of the code.
#pragma once

#include "native/common/channel_sums.cuh"
#include "native/common/long_sums.cuh"
#include "native/common/norm_input.cuh"
#include "native/conv/lines/walk.cuh"

namespace twinfuse::native::lines {

template <class Sums>
__device__ __forceinline__ void store_sums(const Work& work, const Sums (&sums)[kVector]) {
  const Layout& layout = work.layout;
  const Share share(layout);
  const bool exists = share.piece < layout.pieces && share.pack() < layout.packs;
  store_warp_sums<32 - kSlabPacks>(sums, exists ? static_cast<double2*>(work.launch.workspace) +
                                                      (share.piece * layout.packs + share.pack()) * kVector
                                                : nullptr);
}

template <class T>
struct NoEpilogue {
  static constexpr bool kShort = true, kHasOther = false;

  __device__ explicit NoEpilogue(const Work& /*work*/) {}
  __device__ static void* other(const Work& /*work*/) { return nullptr; }
  __device__ void finish(const bool (&/*exist*/)[2], const uint4* /*other*/,
                         Pack<T, kVector> (&/*results*/)[2]) const {}
  __device__ void end_run() const {}
  __device__ void end() const {}
};

// A forward convolution's, with or without statistics.
template <class T>
class StatisticsEpilogue : public NoEpilogue<T> {
  using P = Pack<T, kVector>;

 public:
  __device__ explicit StatisticsEpilogue(const Work& work) : NoEpilogue<T>(work), work_(work) {}

  __device__ __forceinline__ void finish(const bool (&exist)[2], const uint4* /*other*/, P (&results)[2]) {
    statistics_.add_to_run(results, exist[0] + exist[1]);
  }

  __device__ __forceinline__ void end_run() {
    static_assert(2 * kRunSteps <= decltype(statistics_)::kRowsInRun);
    statistics_.end_run();
  }

  __device__ __forceinline__ void end() {
    if (!sums()) return;
    double2 totals[kVector];
    statistics_.total(totals);
    store_sums(work_, totals);
  }

 private:
  __device__ bool sums() const { return work_.launch.op.epilogue.moments != core::Moments::kNone; }

  const Work& work_;
  LongSums<P> statistics_;
};

// A norm's sums behind a ReLU or a ReLU6 need no branch, and so can overlap the next products.
inline bool only_gates(const core::Op& op) {
  const Activation function = op.activation().function;
  return op.epilogue.bn_sums && (function == Activation::kRelu || function == Activation::kRelu6);
}

// Adding to dx; or an activation's derivative and a norm's sums.
template <class T, bool kOnlyGates>
class GradientEpilogue {
  using P = Pack<T, kVector>;

 public:
  static constexpr bool kShort = kOnlyGates, kHasOther = true;

  __device__ explicit GradientEpilogue(const Work& work)
      : work_(work), norm_([&](Port port) { return constants(work, port); }) {
    const core::Kinks kinks = work.launch.op.activation().kinks();
    if (kinks.count > 1) high_ = static_cast<float>(kinks.high);
  }

  __device__ static void* other(const Work& work) {
    return work.launch.args[kOnlyGates || work.launch.op.epilogue.bn_sums ? Port::kX : Port::kDx];
  }

  __device__ __forceinline__ void finish(const bool (&exist)[2], const uint4* other, P (&results)[2]) {
    const P others[] = {P::load(other, 0), P::load(other, kHalfLine)};
    if (!sums()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) results[i] = P::of([&](int c) { return results[i][c] + others[i][c]; });
      return;
    }
    float centred[2 * kVector], u[2 * kVector], gradients[2 * kVector];
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) {
      const int c = i % kVector;
      centred[i] = norm_.centred(others[i / kVector][c], c);
      u[i] = norm_.normalized(others[i / kVector][c], c);
      gradients[i] = results[i / kVector][c];
      if (kOnlyGates && (!exist[i / kVector] | (u[i] <= 0) | (u[i] >= high_))) gradients[i] = 0;
    }
    if constexpr (!kOnlyGates)
      chain_all(work_.launch.op.activation().with(core::Gate::kRecompute), u, 0, gradients);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      results[i] = kOnlyGates || exist[i] ? P::of([&](int c) { return gradients[i * kVector + c]; }) : P{};
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
        // What was only gated needs no rounding.
        const float stored = kOnlyGates ? gradients[i * kVector + c] : results[i][c];
        sums_[c] = {sums_[c].x + stored, fmaf(stored, centred[i * kVector + c], sums_[c].y)};
      }
    }
  }

  __device__ void end_run() const {}

  __device__ __forceinline__ void end() const {
    if (sums()) store_sums(work_, sums_);
  }

 private:
  __device__ bool sums() const { return kOnlyGates || work_.launch.op.epilogue.bn_sums; }

  const Work& work_;
  NormInput<kVector> norm_;
  float high_ = NAN;  // The upper kink. Nothing reaches a NaN.
  float2 sums_[kVector] = {};
};

}  // namespace twinfuse::native::lines
