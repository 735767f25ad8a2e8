// A prologue in shared memory, which one warp of a scheduler applies while the other multiplies.
#pragma once

#include "native/kernels.hpp"

namespace twinfuse::native::pointwise {

inline constexpr int kSchedulers = 4;  // Of a multiprocessor. A block's warps go to them in turn.

// If it `staggers` and has a ReLU, the last four of eight warps apply it to the next stage before they
// multiply, and the first four after. `apply(stage, activation)` changes what this thread copied.
template <class Ring, class Apply>
class StaggeredPrologue {
 public:
  __device__ StaggeredPrologue(Ring& ring, const core::Prologue& prologue, bool staggers, const Apply& apply)
      : ring_(ring),
        apply_(apply),
        activation_(prologue.activation),
        is_early_(staggers && prologue.affine && activation_.function == Activation::kRelu &&
                  __shfl_sync(~0U, threadIdx.x / 32, 0) >= kSchedulers) {
    prepare_early();
  }

  // In the place of the ring's.
  __device__ __forceinline__ unsigned next() {
    if (!is_early_) ring_.prepare([&](unsigned stage) { apply_(stage, activation_); });
    const unsigned stage = ring_.take();
    prepare_early();
    return stage;
  }

 private:
  __device__ __forceinline__ void prepare_early() {
    if (is_early_) ring_.prepare([&](unsigned stage) { apply_(stage, {Activation::kRelu}); });
  }

  Ring& ring_;
  Apply apply_;
  const core::ActivationStage& activation_;
  bool is_early_;
};

}  // namespace twinfuse::native::pointwise
