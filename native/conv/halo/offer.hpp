// Convolutions with at most 64 channels in a group, in all three directions, from compute capability 8.0 on.
#pragma once

#include "native/conv/halo/layout.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// None for an op that the kernels cannot do.
std::vector<core::Candidate> halo_candidates(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
