#pragma once

#include <memory>
#include <vector>

#include "train_demo/kernels.hpp"
#include "train_demo/queue.hpp"
#include "twinfuse/context.hpp"

namespace train {

// A twinfuse context, with the trainer's queue and kernels for the same GPU or CPU.
struct Device {
  explicit Device(const twinfuse::ContextOptions& options, int local_rank = 0);

  std::unique_ptr<Queue> make_queue() const;

  // Zeroed. All device memory comes from the context, so that its memory_use() is the whole of it.
  template <class T>
  twinfuse::Buffer allocate(std::size_t count) const {
    return count == 0 ? twinfuse::Buffer() : context.allocate(count * sizeof(T));
  }

  // The copies wait for the queue, and are complete on return.
  template <class T>
  void write(void* to, const std::vector<T>& values) const {
    if (!values.empty()) context.copy(to, values.data(), values.size() * sizeof(T), queue->stream());
  }

  template <class T>
  std::vector<T> read(const void* from, std::size_t count) const {
    std::vector<T> values(count);
    if (!values.empty()) context.copy(values.data(), from, count * sizeof(T), queue->stream());
    return values;
  }

  template <class T>
  twinfuse::Buffer upload(const std::vector<T>& values) const {
    twinfuse::Buffer buffer = allocate<T>(values.size());
    write(buffer.data(), values);
    return buffer;
  }

  std::unique_ptr<Queue> queue;  // First, so that its stream outlives the handles that have used it.
  std::unique_ptr<Kernels> kernels;
  twinfuse::Context context;
};

template <class T>
T* data_of(const twinfuse::Buffer& buffer) {
  return static_cast<T*>(buffer.data());
}

}  // namespace train
