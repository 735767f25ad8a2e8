#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// For a convolution or one of its gradients. A data gradient may have a kBnApply attached.
Kernels hopper_halo_kernels(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
