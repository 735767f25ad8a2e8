// What the shim asks of CUDA itself. Tests put their own answers in.
#pragma once

#include <functional>

#include "compat/platform.hpp"

namespace twinfuse::shim {

struct Machine {
  std::function<int()> current_device;
  std::function<compat::Platform(BackendChoice, int device)> open;
  std::function<bool(Stream)> is_capturing;
  // Pinned and managed memory are not: kernels can reach them.
  std::function<bool(const void*)> is_host_memory;
};

// Where there is no GPU at all, a handle can only come from a cuDNN that computes on the host, so the CPU
// serves.
Machine this_machine();

}  // namespace twinfuse::shim
