#include "compat/scratch.hpp"

namespace twinfuse::compat {

std::size_t Scratch::total(const std::vector<std::size_t>& sizes) {
  std::size_t bytes = 0;
  for (const std::size_t size : sizes) bytes += core::aligned(size);
  return bytes;
}

std::vector<void*> Scratch::carve(const std::vector<std::size_t>& sizes) {
  // A wrong plan that reads a little past its tensors should fail admission, not kill the process.
  constexpr std::size_t kMargin = std::size_t{1} << 20;
  const std::size_t bytes = total(sizes) + kMargin;
  if (bytes > buffer_.bytes()) {
    buffer_ = {};
    // Allocating is slow, so small needs that creep up share one allocation.
    buffer_ = device_->allocate(bytes < 2 * kMargin ? 2 * kMargin : bytes);
  }
  std::vector<void*> pieces;
  void* next = buffer_.data();
  for (const std::size_t size : sizes) {
    pieces.push_back(size == 0 ? nullptr : next);
    next = core::advance(next, core::aligned(size));
  }
  return pieces;
}

}  // namespace twinfuse::compat
