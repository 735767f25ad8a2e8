// Statuses, device memory and a main function for the examples that call cuDNN themselves.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <array>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>

#include "../check.hpp"

namespace example {

inline void check(cudaError_t status, const std::string& call) {
  if (status != cudaSuccess) throw std::runtime_error(call + ": " + cudaGetErrorName(status));
}

// The last error text belongs to this thread, and often names the condition that failed.
inline void check(cudnnStatus_t status, const std::string& call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 1000> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  std::string message = call + ": " + cudnnGetErrorString(status);
  std::istringstream words(detail.data());
  for (std::string word; words >> word;) message += " " + word;
  throw std::runtime_error(message);
}

#define CHECKED(function, ...) ::example::check(function(__VA_ARGS__), #function)

inline std::shared_ptr<void> device_memory(std::size_t bytes) {
  void* data = nullptr;
  CHECKED(cudaMalloc, &data, bytes);
  return {data, cudaFree};
}

// Always in the order N, C, H, W, or K, C, R, S for a filter. Only the strides say how memory is laid out.
using Dims = std::array<std::int64_t, 4>;

inline Dims nhwc_strides(const Dims& dims) {
  const auto [n, c, h, w] = dims;
  return {h * w * c, 1, w * c, c};
}

inline Dims nchw_strides(const Dims& dims) {
  const auto [n, c, h, w] = dims;
  return {c * h * w, h * w, w, 1};
}

// A tensor on the GPU, in f16 or f32. Copies share the memory.
struct Array {
  Dims dims, strides;
  cudnnDataType_t type;
  std::shared_ptr<void> memory;
  void* data;
  std::int64_t alignment = 16;  // In bytes: what cuDNN is promised about `data`.

  std::size_t count() const { return dims[0] * dims[1] * dims[2] * dims[3]; }

  // Copies `values` to the GPU as NHWC, `offset` bytes past an aligned address. No values means zeros.
  static Array make(const Dims& dims, cudnnDataType_t type, Values values = {}, std::size_t offset = 0) {
    Array array{dims, nhwc_strides(dims), type, nullptr, nullptr};
    values.resize(array.count());
    if (type == CUDNN_DATA_HALF) {
      array.upload<__half>(values, offset);
    } else {
      array.upload<float>(values, offset);
    }
    return array;
  }

  Values values() const { return type == CUDNN_DATA_HALF ? download<__half>() : download<float>(); }

 private:
  template <class T>
  void upload(const Values& from, std::size_t offset) {
    std::vector<T> host(from.size());
    std::transform(from.begin(), from.end(), host.begin(),
                   [](double value) { return T(static_cast<float>(value)); });
    memory = device_memory(offset + host.size() * sizeof(T));
    data = static_cast<char*>(memory.get()) + offset;
    CHECKED(cudaMemcpy, data, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice);
  }

  template <class T>
  Values download() const {
    std::vector<T> host(count());
    CHECKED(cudaMemcpy, host.data(), data, host.size() * sizeof(T), cudaMemcpyDeviceToHost);
    Values to(host.size());
    std::transform(host.begin(), host.end(), to.begin(), [](T value) { return static_cast<float>(value); });
    return to;
  }
};

// Prints what cuDNN makes of a mistake. That differs between GPUs and versions, so it decides nothing.
template <class Attempt>
void show(std::string_view mistake, const Attempt& attempt) {
  std::cout << "\nWith " << mistake << ":" << std::endl;
  try {
    attempt();
    std::cout << "accepted" << std::endl;
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << std::endl;
  }
}

// `body` returns whether its numbers were right. `oldest` is a major compute capability.
inline int run_on_gpu(bool (*body)(cudnnHandle_t), int oldest) {
  cudaDeviceProp gpu{};
  if (const cudaError_t status = cudaGetDeviceProperties(&gpu, 0); status != cudaSuccess)
    return without_gpu(cudaGetErrorString(status));
  if (gpu.major < oldest)
    return without_gpu(gpu.name + (", below compute capability " + std::to_string(oldest)));
  return exit_status([&] {
    std::cout << gpu.name << ", cuDNN " << cudnnGetVersion() << std::endl;
    cudnnHandle_t handle = nullptr;
    CHECKED(cudnnCreate, &handle);
    const std::shared_ptr<cudnnContext> owner(handle, cudnnDestroy);
    return body(handle) ? 0 : 1;
  });
}

}  // namespace example
