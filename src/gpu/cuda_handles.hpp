// Owners of the CUDA runtime's objects.
#pragma once

#include <memory>
#include <type_traits>

#include "gpu/cuda_error.hpp"

namespace twinfuse::gpu {

template <class Handle>
using Unique = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

inline Unique<cudaEvent_t> make_event(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate");
  return {event, cudaEventDestroy};
}

// It does not synchronize with the null stream.
inline Unique<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return {stream, cudaStreamDestroy};
}

}  // namespace twinfuse::gpu
