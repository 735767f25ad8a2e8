// What this machine has of the GPU, its driver and NVIDIA's libraries.
#pragma once

#include <string>
#include <vector>

#include "twinfuse/doctor.hpp"

namespace twinfuse::gpu {

// A missing piece is reported, not thrown. -1 is the current device.
std::vector<Component> installed_components(int device);

// The file behind a function of a loaded library. Empty for null.
std::string file_of(void* function);

}  // namespace twinfuse::gpu
