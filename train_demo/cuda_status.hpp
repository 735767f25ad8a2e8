#pragma once

#include <cuda_runtime_api.h>

#include "train_demo/errors.hpp"

namespace train {

// `action` completes "CUDA could not ...".
inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not ", action, ": ", cudaGetErrorString(status), ".");
}

}  // namespace train
