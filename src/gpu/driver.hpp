// The CUDA driver's own functions. It is not linked, so that programs start on a machine without it.
#pragma once

#include "gpu/shared_library.hpp"

namespace twinfuse::gpu {

// Null if this driver lacks it.
template <class Function>
Function* driver_function(const char* name) {
  static const SharedLibrary kDriver = SharedLibrary::find("libcuda.so.1", "");
  return kDriver.function<Function>(name);
}

}  // namespace twinfuse::gpu
