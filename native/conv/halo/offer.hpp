// Convolutions with at most 64 channels in a group, in all three directions, from compute capability 8.0 on.
#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// None for an op that the kernels cannot do.
Kernels halo_kernels(const core::Op& op, const gpu::Hardware& hardware);

// Whether they fuse what the op asks for, whatever its window and groups.
bool has_halo_stages(const core::Op& op);

}  // namespace twinfuse::native
