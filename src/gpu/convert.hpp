#pragma once

#include "device/device.hpp"

namespace twinfuse::gpu {

void launch_conversion(const core::Conversion& conversion, Stream stream);
// Whether this build has machine code or PTX for the current device.
bool kernels_fit_device();

}  // namespace twinfuse::gpu
