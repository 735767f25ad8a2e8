#include "compat/scratch.hpp"

namespace twinfuse::compat {

std::vector<void*> Scratch::carve(const std::vector<std::size_t>& sizes) {
  // A wrong plan that reads a little past its tensors should fail admission, not kill the process.
  constexpr std::size_t kMargin = std::size_t{1} << 20;
  std::size_t total = 0;
  for (const std::size_t size : sizes) total += core::aligned(size);
  if (total + kMargin > buffer_.bytes()) {
    buffer_ = {};
    buffer_ = device_->allocate(total + kMargin);
  }
  std::vector<void*> pieces;
  void* next = buffer_.data();
  for (const std::size_t size : sizes) {
    pieces.push_back(next);
    next = core::advance(next, core::aligned(size));
  }
  return pieces;
}

}  // namespace twinfuse::compat
