#pragma once

#include <memory>
#include <vector>

#include "device/device.hpp"

namespace twinfuse::compat {

// Device memory that is reused from op to op, and grows when it must.
class Scratch {
 public:
  explicit Scratch(std::shared_ptr<core::Device> device) : device_(std::move(device)) {}

  // One aligned piece for each size, or null for a size of zero. Earlier pieces become invalid. Throws
  // ErrorCode::kOutOfMemory.
  std::vector<void*> carve(const std::vector<std::size_t>& sizes);
  void* take(std::size_t bytes) { return carve({bytes}).front(); }
  // What carving these sizes uses.
  static std::size_t total(const std::vector<std::size_t>& sizes);

 private:
  std::shared_ptr<core::Device> device_;
  Buffer buffer_;
};

// Sets every bit: a NaN in each floating type, so an element that a plan leaves unwritten shows.
inline void poison(core::Device& device, void* data, std::size_t bytes, Stream stream) {
  if (bytes > 0) device.fill(data, 0xff, bytes, stream);
}

}  // namespace twinfuse::compat
