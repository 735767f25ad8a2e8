#pragma once

#include <functional>
#include <memory>

#include "twinfuse/tensor.hpp"

namespace train {

// Where work runs in order: a CUDA stream, or the calling thread.
class Queue {
 public:
  using Work = std::function<void()>;

  virtual ~Queue() = default;

  virtual twinfuse::Stream stream() const = 0;
  // Records what `work` queues, without running it. The result queues it all again with one launch.
  // It is empty, and `work` is not called, where nothing can be recorded.
  virtual Work capture(const Work& work) = 0;
  // Runs `work` and waits for it.
  virtual double milliseconds(const Work& work) = 0;
};

// Only in a build with CUDA.
std::unique_ptr<Queue> make_cuda_queue();
// Deals this machine's GPUs, if it has any, to its ranks in turn.
void select_gpu(int local_rank);

}  // namespace train
