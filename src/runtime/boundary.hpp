// Where the caller's views meet the dense tensors that ops take.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "device/device.hpp"

namespace twinfuse::layers {

// One of the caller's tensors, as the plan has it.
struct Slot {
  std::string name;
  TensorView dense;  // Without data.
  bool activation;  // Its type is fixed, and it may be given as [N, C]. Parameters come in any floating type.
  const char* advice = "";  // Follows the error for a wrong shape.

  std::size_t bytes() const { return element_count(dense.shape) * size_of(dense.dtype); }
};

// Throws, naming the tensor, unless the view fits the slot. Returns it with the slot's rank and its strides
// spelled out.
TensorView checked_view(const Slot& slot, const TensorView& view, bool written, core::Device& device);
void check_buffer(const char* name, const BufferView& buffer, std::size_t bytes, core::Device& device);

// A quick way past checked_view for the views of one call, which mostly lie in a few allocations.
class QuickCheck {
 public:
  explicit QuickCheck(core::Device& device) : device_(device) {}
  // True if the view is spelled just as the slot's dense one, aligned, and in the device's memory.
  bool passes(const Slot& slot, const TensorView& view);

 private:
  core::Device& device_;
  std::array<core::AddressRange, 8> allocations_{};  // The latest that the device was asked about.
  std::size_t asked_ = 0;
};

// Whether ops can take a checked view as it is.
bool is_direct(const Slot& slot, const TensorView& view);
// Between checked views, or a slot's dense view with data.
core::Conversion conversion(const TensorView& from, const TensorView& to);

// The bytes that a checked view covers if it has no gaps. Zero if it has, since another view may lie in them.
std::size_t solid_bytes(const TensorView& view);

struct Region {
  const std::string* name;
  const void* data;
  std::size_t bytes;
  bool written;
};

// Throws, naming both, if a region that is written overlaps another.
void require_apart(std::vector<Region> regions);

}  // namespace twinfuse::layers
