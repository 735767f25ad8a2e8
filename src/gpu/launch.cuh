// Launch helpers for every folder with kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/cuda_error.hpp"

namespace twinfuse::gpu {

inline constexpr int kThreads = 256;

// Blocks of kThreads for a grid-stride loop over `count` items.
inline unsigned blocks_for(std::int64_t count, std::int64_t most = 1 << 16) {
  return static_cast<unsigned>(std::clamp<std::int64_t>((count + kThreads - 1) / kThreads, 1, most));
}

__device__ inline std::int64_t first_item() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline std::int64_t item_step() { return std::int64_t{gridDim.x} * kThreads; }

struct Grid {
  template <class Blocks>
  Grid(Blocks count, int size = kThreads, int bytes = 0)
      : blocks(count), threads(size), shared_bytes(bytes) {}
  dim3 blocks;
  int threads, shared_bytes;
  unsigned cluster = 0;  // Blocks along x, up to 16. Only for compute capability 9.0.
  // All blocks run at once, and so may wait for each other. Not with a cluster. Ask has_whole_gpu() first: in
  // a CUDA graph, a grid that does not fit never ends.
  bool cooperative = false;
};

// For more than 48 KB. Threads that launch one kernel with different sizes must all ask for the largest.
template <class... Parameters>
void allow_shared_memory(void (*kernel)(Parameters...), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "Asking for shared memory");
}

// `name` stands for the kernel in an error.
template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), const Grid& grid, const char* name, Stream stream,
                   const std::type_identity_t<Parameters>&... arguments) {
  constexpr unsigned kLargestPortableCluster = 8;
  if (grid.cluster > kLargestPortableCluster)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), name);
  cudaLaunchAttribute manner{grid.cooperative ? cudaLaunchAttributeCooperative
                                              : cudaLaunchAttributeClusterDimension};
  if (grid.cooperative) {
    manner.val.cooperative = 1;
  } else {
    manner.val.clusterDim = {grid.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<std::size_t>(grid.shared_bytes),
                                  cuda_stream(stream),
                                  &manner,
                                  grid.cooperative || grid.cluster > 0 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

template <class Task>
__global__ void __launch_bounds__(kThreads) for_each_kernel(const __grid_constant__ Task task) {
  const std::int64_t count = task.count();
  for (std::int64_t i = first_item(); i < count; i += item_step()) task.apply(i);
}

// Calls task.apply(i) for each i below task.count().
template <class Task>
void for_each(const Task& task, const char* name, Stream stream) {
  launch_kernel(for_each_kernel<Task>, blocks_for(task.count()), name, stream, task);
}

}  // namespace twinfuse::gpu
