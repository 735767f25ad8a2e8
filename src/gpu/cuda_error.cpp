#include "gpu/cuda_error.hpp"

#include "base/text.hpp"

namespace twinfuse::gpu {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next launch is not blamed.
  core::require(
      status != cudaErrorStreamCaptureUnsupported, what,
      " is not allowed while a CUDA graph is being captured. Plan and allocate before the capture.");
  core::fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kDevice, what,
             " failed: ", cudaGetErrorString(status), ".");
}

}  // namespace twinfuse::gpu
