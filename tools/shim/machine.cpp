#include "shim/machine.hpp"

#include "gpu/cuda_error.hpp"
#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

constexpr int kNoGpu = -1;

int current_device() {
  int device = kNoGpu, driver = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) return device;
  cudaDriverGetVersion(&driver);
  if (status == cudaErrorNoDevice || driver == 0) return kNoGpu;
  not_supported("The shim's CUDA runtime cannot start: ", cudaGetErrorString(status),
                ". TWINFUSE_FUSEDOPS=legacy does without it.");
}

compat::Platform open(BackendChoice choice, int device) {
  if (device == kNoGpu) return compat::open_platform(BackendChoice::kReference, device);
  compat::Platform platform = compat::open_platform(choice, device);
  if (!platform.device->is_gpu()) not_supported("The shim cannot use this GPU: ", platform.remark, ".");
  return platform;
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(gpu::cuda_stream(stream), &capture);
  return status == cudaErrorStreamCaptureImplicit || capture != cudaStreamCaptureStatusNone;
}

bool is_host_memory(const void* pointer) {
  cudaPointerAttributes attributes{};
  return cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess &&
         attributes.type == cudaMemoryTypeUnregistered;
}

}  // namespace

Machine this_machine() { return {current_device, open, is_capturing, is_host_memory}; }

}  // namespace twinfuse::shim
