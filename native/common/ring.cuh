// The stages in shared memory that a kernel copies into and multiplies from.
#pragma once

#include "native/common/places.cuh"
#include "native/common/stages.cuh"

namespace twinfuse::native {

// A prologue, on two of this thread's Packs that lie kApart.
template <class T, int kApart>
__device__ __forceinline__ void normalize(uint4* first, const Pack<float, kVector>& scale,
                                          const Pack<float, kVector>& bias,
                                          const core::ActivationStage& activation,
                                          const bool (&wanted)[2] = {true, true}) {
  constexpr int kCount = 2;
  using P = Pack<T, kVector>;
  float values[kCount * kVector];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const P pack = P::load(first, i * kApart);
#pragma unroll
    for (int c = 0; c < kVector; ++c) values[i * kVector + c] = fmaf(pack[c], scale[c], bias[c]);
  }
  P results[kCount];
  if (activation.function == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kCount * kPairs; ++i)
      results[i / kPairs].values[i % kPairs] = narrow_relu<T>(values[2 * i], values[2 * i + 1]);
  } else {
    activate_all(activation, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = P::of([&](int c) { return values[i * kVector + c]; });
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (wanted[i]) results[i].store(first, i * kApart);
  }
}

// Which threads read what each other has copied.
enum class Readers { kBlock, kWarp };

// `copy(stage)` starts this thread's copies for the next step, if there is one. A stage is an offset in
// bytes.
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
    const unsigned stage = last_ == (kStages - 1) * stage_bytes_ ? 0 : last_ + stage_bytes_;
    await_copies<kStages - 2>();
    change(stage);
    if constexpr (kReaders == Readers::kBlock) {
      __syncthreads();
    } else {
      __syncwarp();
    }
    fill();
    return last_ = stage;
  }

 private:
  __device__ __forceinline__ void fill() {
    copy_(last_);
    commit_copies();
  }

  Copy copy_;
  unsigned stage_bytes_, last_ = 0;  // The stage that was read last, and so is filled next.
};

}  // namespace twinfuse::native
