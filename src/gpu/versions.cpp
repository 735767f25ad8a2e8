#include "gpu/versions.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <array>

#include "base/text.hpp"
#include "gpu/cublas_lt.hpp"
#include "gpu/cudnn.hpp"
#include "gpu/hardware.hpp"
#include "gpu/nvrtc.hpp"

namespace twinfuse::gpu {
namespace {

using core::text;

constexpr int kCudaMajor = CUDART_VERSION / 1000;

std::string cuda_version(std::size_t number) { return text(number / 1000, ".", number % 1000 / 10); }

std::string library_version(std::size_t number) {
  return text(number / 10000, ".", number % 10000 / 100, ".", number % 100);
}

int driver_cuda_version() {
  int number = 0;
  cudaDriverGetVersion(&number);
  return number;
}

// Such as "580.65.06". Only NVML knows it, and a container may lack NVML.
std::string driver_release() {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr) return {};
  const auto start = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  const auto stop = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlShutdown"));
  const auto get = reinterpret_cast<int (*)(char*, unsigned)>(dlsym(nvml, "nvmlSystemGetDriverVersion"));
  if (start == nullptr || stop == nullptr || get == nullptr || start() != 0) return {};
  std::array<char, 96> release{};
  const bool known = get(release.data(), release.size()) == 0;
  stop();
  return known ? release.data() : "";
}

Component graphics_card(int device) {
  int count = 0;
  cudaDeviceProp properties{};
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && device == -1) status = cudaGetDevice(&device);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&properties, device);
  if (status == cudaSuccess) {
    return {"GPU", text(properties.name, ", compute capability ", properties.major, ".", properties.minor,
                        ", ", properties.totalGlobalMem >> 20, " MiB, device ", device, " of ", count)};
  }
  cudaGetLastError();
  if (driver_cuda_version() == 0) return {.name = "GPU", .problem = "none can be seen without a driver"};
  return {
      .name = "GPU",
      .problem = text("CUDA says: ", cudaGetErrorString(status),
                      "; see that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it")};
}

Component driver() {
  const int number = driver_cuda_version();
  const std::string remedy = text("install an NVIDIA driver for CUDA ", kCudaMajor, " or later");
  if (number == 0) {
    return {
        .name = "driver",
        .problem = text("libcuda.so.1 was not found; ", remedy, ", or start the container with --gpus all")};
  }
  const std::string release = driver_release();
  return {.name = "driver",
          .found = text(release, release.empty() ? "" : ", ", "for CUDA up to ", cuda_version(number)),
          .problem = number / 1000 < kCudaMajor ? "it is too old for this build; " + remedy : ""};
}

Component loaded_cudnn() {
  const std::string remedy = text("install cuDNN 9 (pip install nvidia-cudnn-cu", kCudaMajor,
                                  "), and set TWINFUSE_CUDNN to its libcudnn.so.9 if it is not found");
  Component cudnn{"cuDNN loaded"};
  try {
    const SharedLibrary library = Cudnn::find();
    auto* version = library.function<decltype(cudnnGetVersion)>("cudnnGetVersion");
    auto* cuda = library.function<decltype(cudnnGetCudartVersion)>("cudnnGetCudartVersion");
    cudnn.path = file_of(reinterpret_cast<void*>(version));
    if (version == nullptr || version() / 10000 != 9) {
      cudnn.problem = "the library loaded as cuDNN is not cuDNN 9; " + remedy;
    } else {
      cudnn.found =
          library_version(version()) + (cuda == nullptr ? "" : ", for CUDA " + cuda_version(cuda()));
    }
  } catch (const Error& error) {
    cudnn.problem = text(error.what(), "; or ", remedy);
  }
  return cudnn;
}

Component cublas_lt() {
  Component cublas{"cuBLASLt"};
  try {
    auto* version = CublasLt::find().function<decltype(cublasLtGetVersion)>("cublasLtGetVersion");
    core::require(version != nullptr, "the library loaded as cuBLASLt has no cublasLtGetVersion");
    cublas.found = library_version(version());
    cublas.path = file_of(reinterpret_cast<void*>(version));
  } catch (const Error& error) {
    cublas.problem = text(error.what(), "; it comes with the CUDA ", kCudaMajor, " toolkit");
  }
  return cublas;
}

Component nvrtc(int device) {
  const Nvrtc& found = nvrtc_for(device_architecture(device));
  return {"NVRTC", found.version + (found.problem.empty() ? ", compiles a test kernel" : ""), found.path,
          found.problem};
}

}  // namespace

std::string file_of(void* function) {
  Dl_info info{};
  if (function == nullptr || dladdr(function, &info) == 0 || info.dli_fname == nullptr) return {};
  return info.dli_fname;
}

std::vector<Component> installed_components(int device) {
  return {graphics_card(device),
          driver(),
          {"CUDA runtime", cuda_version(CUDART_VERSION) + ", linked in"},
          {"cuDNN built against", library_version(CUDNN_VERSION)},
          loaded_cudnn(),
          cublas_lt(),
          nvrtc(device)};
}

}  // namespace twinfuse::gpu
