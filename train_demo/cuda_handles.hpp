#pragma once

#include <memory>
#include <type_traits>

#include "train_demo/cuda_status.hpp"

namespace train {

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

// A lower number is a higher priority, and CUDA clamps it to what the GPU has.
inline Owned<cudaStream_t> make_stream(int priority = 0) {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return {stream, cudaStreamDestroy};
}

inline Owned<cudaEvent_t> make_event(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, cudaEventDestroy};
}

}  // namespace train
