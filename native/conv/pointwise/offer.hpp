#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// Nothing for an op that the kernels of layout.hpp cannot do.
Kernels pointwise_kernels(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
