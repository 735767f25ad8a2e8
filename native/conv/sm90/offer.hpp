// All the kernels that only compute capability 9.0 has.
#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// For a convolution, kProducts or a group. Each kernel's own list may count on 16-bit tensors whose channels
// and slices fill whole Packs. Only the halo kernels are asked about grouped convolutions.
Kernels hopper_kernels(const core::Op& op, const gpu::Hardware& hardware);

// Whether ChannelGradient can do all of a data gradient's options.
bool has_channel_row_epilogue(const core::Op& op);

}  // namespace twinfuse::native
