// How the kernels of an op are launched.
#pragma once

#include "gpu/launch.cuh"
#include "native/kernels.hpp"

namespace twinfuse::native {

// What an error calls the op's kernels. The names are literals, and so end in a zero.
inline const char* name_of(const Launch& launch) { return core::name(launch.op.kind).data(); }

template <class... Parameters>
void start(const Launch& launch, void (*kernel)(Parameters...), const gpu::Grid& grid,
           const std::type_identity_t<Parameters>&... arguments) {
  gpu::launch_kernel(kernel, grid, name_of(launch), launch.stream, arguments...);
}

// For a kernel that may need more than 48 KB of shared memory, and has none but the dynamic kind.
template <class... Parameters>
void start_large(const Launch& launch, void (*kernel)(Parameters...), const gpu::Grid& grid,
                 const std::type_identity_t<Parameters>&... arguments) {
  gpu::allow_shared_memory(kernel, launch.hardware.block_shared_bytes);
  start(launch, kernel, grid, arguments...);
}

// Calls task.apply(i) for each i below task.count().
template <class Task>
void start_each(const Launch& launch, const Task& task) {
  gpu::for_each(task, name_of(launch), launch.stream);
}

}  // namespace twinfuse::native
