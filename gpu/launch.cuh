// Launch helpers for every folder with kernels.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/cuda_error.hpp"

namespace twinfuse::gpu {

inline constexpr int kThreads = 256;

// Blocks of kThreads for a grid-stride loop over `count` items.
inline unsigned blocks_for(std::int64_t count, std::int64_t most = 1 << 16) {
  return static_cast<unsigned>(std::clamp<std::int64_t>((count + kThreads - 1) / kThreads, 1, most));
}

__device__ inline std::int64_t first_item() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline std::int64_t item_step() { return std::int64_t{gridDim.x} * kThreads; }

template <class Task>
__global__ void __launch_bounds__(kThreads) for_each_kernel(const __grid_constant__ Task task) {
  const std::int64_t count = task.count();
  for (std::int64_t i = first_item(); i < count; i += item_step()) task.apply(i);
}

// Calls task.apply(i) for each i below task.count().
template <class Task>
void for_each(const Task& task, const char* name, Stream stream) {
  for_each_kernel<<<blocks_for(task.count()), kThreads, 0, cuda_stream(stream)>>>(task);
  check(cudaGetLastError(), name);
}

}  // namespace twinfuse::gpu
