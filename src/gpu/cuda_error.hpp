#pragma once

#include <cuda_runtime_api.h>

#include "twinfuse/tensor.hpp"

namespace twinfuse::gpu {

// Throws unless `status` is success. `what` names the call or kernel.
void check(cudaError_t status, const char* what);

inline cudaStream_t cuda_stream(Stream stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace twinfuse::gpu
