#include "gpu/convert.hpp"
#include "gpu/launch.cuh"

namespace twinfuse::gpu {

void launch_conversion(const core::Conversion& conversion, Stream stream) {
  for_each(conversion, "The conversion kernel", stream);
}

bool kernels_fit_device() {
  cudaFuncAttributes attributes;
  const bool fits = cudaFuncGetAttributes(&attributes, for_each_kernel<core::Conversion>) == cudaSuccess;
  cudaGetLastError();
  return fits;
}

}  // namespace twinfuse::gpu
