#include "core/device.hpp"

#include "core/text.hpp"

namespace twinfuse::core {

Buffer Device::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  void* data = aligned(bytes) < bytes ? nullptr : acquire(aligned(bytes));
  if (data == nullptr) {
    fail(ErrorCode::kOutOfMemory, "There is no room for ", bytes, " more bytes on ", description(),
         "; twinfuse holds ", bytes_.load(), " there. Use a smaller batch.");
  }
  const std::size_t now = bytes_ += bytes;
  std::size_t peak = peak_bytes_;
  while (peak < now && !peak_bytes_.compare_exchange_weak(peak, now)) {
  }
  const auto give_back = [device = shared_from_this(), bytes](void* memory) {
    device->release(memory);
    device->bytes_ -= bytes;
  };
  return {std::shared_ptr<void>(data, give_back), bytes};
}

}  // namespace twinfuse::core
