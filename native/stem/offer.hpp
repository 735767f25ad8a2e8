#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// Needs Hardware::has_mma().
Kernels stem_kernels(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
