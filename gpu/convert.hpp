#pragma once

#include "core/device.hpp"

namespace twinfuse::gpu {

void launch_conversion(const core::Conversion& conversion, Stream stream);
// Whether this build has machine code or PTX for the current device.
bool kernels_fit_device();
// Whether those kernels were built for compute capability 9.0 or later, and so can wait for the one before
// them.
bool kernels_can_wait();

}  // namespace twinfuse::gpu
