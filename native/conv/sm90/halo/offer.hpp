#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// For a convolution or one of its gradients; or for a kBnApply whose companion is the data gradient of its
// result.
std::vector<core::Candidate> hopper_halo_candidates(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
