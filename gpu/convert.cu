#include "gpu/convert.hpp"
#include "gpu/launch.cuh"

namespace twinfuse::gpu {

void launch_conversion(const core::Conversion& conversion, Stream stream) {
  for_each(conversion, "The conversion kernel", stream);
}

bool kernels_fit_device() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, for_each_kernel<core::Conversion>);
  cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    return false;
  }
  check(status, "Loading a kernel");
  return true;
}

bool kernels_can_wait() {
  thread_local int known_device = -1;
  thread_local bool can_wait = false;
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  if (device == known_device) return can_wait;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, for_each_kernel<core::Conversion>), "Loading a kernel");
  known_device = device;
  return can_wait = attributes.ptxVersion >= 90;
}

}  // namespace twinfuse::gpu
