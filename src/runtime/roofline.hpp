// The two rates that bound an op on a device. Measuring them allocates and synchronizes.
#pragma once

#include "compat/platform.hpp"

namespace twinfuse::layers {

// Bytes read plus written in a second, by a copy that is larger than the caches.
double measure_bandwidth(core::Device& device);
// Multiplications plus additions in a second, by the fastest plan for a large matrix product of zeros.
double measure_matrix_rate(const compat::Platform& platform, DType dtype, bool tf32);

}  // namespace twinfuse::layers
