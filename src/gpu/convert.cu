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

}  // namespace twinfuse::gpu
