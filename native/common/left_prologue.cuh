// A prologue on multiply_add's left operand, whose rows are 16 channels of x. In registers it needs no trip
// through shared memory.
#pragma once

#include "native/common/ring.cuh"

namespace twinfuse::native {

template <class T>
class LeftPrologue {
 public:
  __device__ LeftPrologue(const Launch& launch, int first_channel, bool wanted) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = first_channel + 8 * i + threadIdx.x % 32 / 4;
      if (!wanted || channel >= launch.op.shape.c) continue;
      scale_[i] = launch.args.as<float>(Port::kScale)[channel];
      bias_[i] = launch.args.as<float>(Port::kBias)[channel];
    }
  }

  __device__ __forceinline__ uint4 apply(const core::ActivationStage& activation, uint4 left) const {
    const Pack<T, kVector> x{{left.x, left.y, left.z, left.w}};
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = fmaf(x[i], scale_[i / 2 % 2], bias_[i / 2 % 2]);
    unsigned pairs[kPairs];
    narrow_activated<T>(activation, values, pairs);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  float scale_[2] = {}, bias_[2] = {};
};

}  // namespace twinfuse::native
