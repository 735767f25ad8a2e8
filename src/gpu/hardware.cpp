#include "gpu/hardware.hpp"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.hpp"
#include "gpu/convert.hpp"
#include "gpu/cuda_error.hpp"
#include "gpu/driver.hpp"

namespace twinfuse::gpu {
namespace {

constexpr std::array<Hardware, 4> kLimits{{{75, 0, 64 << 10, 64 << 10},
                                           {80, 0, 164 << 10, 163 << 10},
                                           {86, 0, 100 << 10, kPortableSharedBytes},
                                           {90, 0, 228 << 10, 227 << 10}}};

int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

std::optional<int> max_architecture() {
  const char* const value = std::getenv("TWINFUSE_MAX_ARCH");
  if (value == nullptr || *value == 0) return std::nullopt;
  for (const Hardware& each : kLimits) {
    if (core::text(each.architecture) == value) return each.architecture;
  }
  core::fail(ErrorCode::kInvalidArgument, "TWINFUSE_MAX_ARCH is '", value, "'; it must be 75, 80, 86 or 90.");
}

Hardware limited(Hardware hardware, int architecture) {
  const Hardware& limit = *std::ranges::find(kLimits, architecture, &Hardware::architecture);
  // A later GPU lacks Hopper's own instructions, so what is left is Ada's.
  if (hardware.architecture > architecture) hardware.architecture = limit.is_hopper() ? 89 : architecture;
  hardware.shared_bytes = std::min(hardware.shared_bytes, limit.shared_bytes);
  hardware.block_shared_bytes = std::min(hardware.block_shared_bytes, limit.block_shared_bytes);
  return hardware;
}

Hardware usable_hardware() {
  const Hardware hardware{device_architecture(), attribute(cudaDevAttrMultiProcessorCount),
                          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), compiled_architecture()};
  const std::optional<int> most = max_architecture();
  return most ? limited(hardware, *most) : hardware;
}

bool has_whole_gpu(Stream stream) {
  static auto* const kQuery = driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  CUgreenCtx green = nullptr;
  return kQuery == nullptr || (kQuery(cuda_stream(stream), &green) == CUDA_SUCCESS && green == nullptr);
}

int device_architecture(int device) {
  int major = 0, minor = 0;
  if (device == -1) cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (major == 0) cudaGetLastError();
  return 10 * major + minor;
}

}  // namespace twinfuse::gpu
