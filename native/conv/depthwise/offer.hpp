#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// For a convolution, or for a pair of its two gradients. Going back, a kBnApply may be attached. None unless
// each group has one channel.
Kernels depthwise_kernels(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
