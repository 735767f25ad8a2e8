#pragma once

#include <cuda_runtime_api.h>

#include "device/device.hpp"

namespace twinfuse::gpu {

void launch_conversion(const core::Conversion& conversion, Stream stream);
// Shows whether this build has machine code or PTX that the current device and its driver take.
cudaError_t load_a_kernel();

// See Hardware::compiled.
int compiled_architecture();

}  // namespace twinfuse::gpu
