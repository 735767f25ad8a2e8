#pragma once

#include "gpu/hardware.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// Puts the stem's kernel for the op, if there is one, first in the offer. Needs has_mma_kernels().
void add_stem_candidate(const core::Op& op, const gpu::Hardware& hardware, core::Offer& offer);

}  // namespace twinfuse::native
