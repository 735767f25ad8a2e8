#pragma once

#include "gpu/hardware.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// For a convolution, or for a group of its two gradients. None unless each group has one channel.
std::vector<core::Candidate> depthwise_candidates(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
