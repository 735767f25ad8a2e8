// The stages in shared memory that the kernels copy into and multiply from.
#pragma once

#include "native/common/mma.cuh"
#include "native/common/stages.cuh"
#include "native/conv/pointwise/layout.hpp"

namespace twinfuse::native::pointwise {

// A prologue, on this thread's Pack at that place and on its next one.
template <class P>
__device__ __forceinline__ void normalize_two(uint4* stage, int at, const Pack<float, kVector>& scale,
                                              const Pack<float, kVector>& bias,
                                              const core::ActivationStage& activation) {
  const P packs[] = {P::load(stage, at), P::load(stage, at + kBlockThreads)};
  float values[2 * kVector];
#pragma unroll
  for (int i = 0; i < 2 * kVector; ++i)
    values[i] = fmaf(packs[i / kVector][i % kVector], scale[i % kVector], bias[i % kVector]);
  activate_all(activation, values);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    P::of([&](int c) { return values[i * kVector + c]; }).store(stage, at + i * kBlockThreads);
}

// `copy(stage)` starts this thread's copies for the next step, if there is one.
template <class Copy>
class Ring {
 public:
  __device__ Ring(int stage_bytes, const Copy& copy)
      : copy_(copy), stage_packs_(stage_bytes / sizeof(uint4)) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fill(i);
  }

  // The next stage, once all have copied it. Before that, `change(stage)` may change what this thread copied.
  template <class Change>
  __device__ __forceinline__ const uint4* next(const Change& change) {
    uint4* const own = stage(position_);
    await_copies<kStages - 2>();
    change(own);
    __syncthreads();
    fill(position_++ + kStages - 1);
    return own;
  }

 private:
  __device__ uint4* stage(unsigned i) const { return &shared_memory<uint4>() + i % kStages * stage_packs_; }

  __device__ __forceinline__ void fill(unsigned i) {
    copy_(stage(i));
    commit_copies();
  }

  Copy copy_;
  unsigned stage_packs_, position_ = 0;
};

}  // namespace twinfuse::native::pointwise
