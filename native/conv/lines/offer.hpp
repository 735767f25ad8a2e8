#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// From compute capability 8.0 on. None unless the groups fill bundles of 16 channels.
Kernels line_buffer_kernels(const core::Op& op, const gpu::Hardware& hardware);

}  // namespace twinfuse::native
