// The stages in shared memory that a kernel copies into and multiplies from.
#pragma once

#include "native/common/places.cuh"
#include "native/common/stages.cuh"

namespace twinfuse::native {

// The end of a prologue. It spoils `values`.
template <class T, int kCount>
__device__ __forceinline__ void narrow_activated(const core::ActivationStage& activation,
                                                 float (&values)[2 * kCount], unsigned (&pairs)[kCount]) {
  const auto round = [&](const auto& two) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pairs[i] = two(values[2 * i], values[2 * i + 1]);
  };
  if (activation.function == Activation::kRelu) {
    round(narrow_clamped<T, false>);
  } else if (activation.function == Activation::kRelu6) {
    round(narrow_clamped<T, true>);
  } else {
    activate_all(activation, values);
    round(narrow<T>);
  }
}

// A prologue, on one or two of this thread's Packs that lie kApart.
template <class T, int kApart, int kCount = 2>
__device__ __forceinline__ void normalize(uint4* first, const Pack<float, kVector>& scale,
                                          const Pack<float, kVector>& bias,
                                          const core::ActivationStage& activation,
                                          const bool (&wanted)[2] = {true, true}) {
  using P = Pack<T, kVector>;
  float values[kCount * kVector];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const P pack = P::load(first, i * kApart);
#pragma unroll
    for (int c = 0; c < kVector; ++c) values[i * kVector + c] = fmaf(pack[c], scale[c], bias[c]);
  }
  unsigned pairs[kCount * kPairs];
  narrow_activated<T>(activation, values, pairs);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (wanted[i]) Pairs::of([&](int c) { return pairs[i * kPairs + c]; }).store(first, i * kApart);
  }
}

// Likewise on an even number of them. Only a ReLU's code is short enough to unroll.
template <class T, int kApart, int kCount>
__device__ __forceinline__ void normalize_all(uint4* first, const Pack<float, kVector>& scale,
                                              const Pack<float, kVector>& bias,
                                              const core::ActivationStage& activation) {
  if (activation.function == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      normalize<T, kApart>(first + i * kApart, scale, bias, {Activation::kRelu});
  } else {
#pragma unroll 1
    for (int i = 0; i < kCount; i += 2) normalize<T, kApart>(first + i * kApart, scale, bias, activation);
  }
}

// Which threads read what each other has copied. Within a block, the value is their number.
enum class Readers { kBlock, kWarp = 32, kTwoWarps = 64, kLastSixWarps = 192 };

template <Readers kReaders>
__device__ __forceinline__ void synchronize() {
  [[maybe_unused]] constexpr auto kCount = static_cast<unsigned>(kReaders);
  if constexpr (kReaders == Readers::kBlock) {
    __syncthreads();
  } else if constexpr (kReaders == Readers::kWarp) {
    __syncwarp();
  } else if constexpr (kReaders == Readers::kLastSixWarps) {
    // Their roles differ, and bar.sync is only for warps that reach the same instruction.
    asm volatile("barrier.sync 1, %0;" ::"n"(kCount) : "memory");
  } else {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kCount), "n"(kCount) : "memory");
  }
}

// `copy(stage)` starts this thread's copies for the next step, if there is one. A stage is an offset in
// bytes. A load that follows the constructor waits behind all of its copies.
template <int kStages, Readers kReaders, class Copy>
class Ring {
 public:
  __device__ Ring(unsigned stage_bytes, const Copy& copy) : copy_(copy), stage_bytes_(stage_bytes) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i, last_ += stage_bytes_) fill();
  }

  // The next stage, once all have copied it. Before that, `change(stage)` may change what this thread copied.
  template <class Change>
  __device__ __forceinline__ unsigned next(const Change& change) {
    prepare(change);
    return take();
  }

  __device__ __forceinline__ unsigned next() {
    return next([](unsigned /*stage*/) {});
  }

  // The two halves of next(): one prepare() comes before each take(). A warp may prepare a stage before it
  // reads the one that it took last.
  template <class Change>
  __device__ __forceinline__ void prepare(const Change& change) const {
    const unsigned stage = following();
    await_copies<kStages - 2>();
    change(stage);
  }

  __device__ __forceinline__ unsigned take() {
    const unsigned stage = following();
    synchronize<kReaders>();
    fill();
    return last_ = stage;
  }

  // Before the first take(), this stage is free for other uses.
  __device__ unsigned spare() const { return last_; }

 private:
  __device__ unsigned following() const {
    return last_ == (kStages - 1) * stage_bytes_ ? 0 : last_ + stage_bytes_;
  }

  __device__ __forceinline__ void fill() {
    copy_(last_);
    commit_copies();
  }

  Copy copy_;
  unsigned stage_bytes_, last_ = 0;  // The stage that was read last, and so is filled next.
};

}  // namespace twinfuse::native
