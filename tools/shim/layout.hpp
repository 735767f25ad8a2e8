// A caller's tensor, as its descriptor and placeholder have it.
#pragma once

#include <array>

#include "shim/packs.hpp"

namespace twinfuse::shim {

// Axes are in twinfuse's order: N, H, W, C or K, R, S, C. A vector, and the mask's bytes, lie along the last.
struct Layout {
  using Axes = std::array<std::int64_t, 4>;

  DType dtype = DType::kF32;
  Axes extents = {1, 1, 1, 1};
  Axes strides = {0, 0, 0, 1};
  std::int64_t origin = 0;    // Where the first element is, if strides are negative.
  std::size_t alignment = 1;  // What the placeholder promises.

  bool is_dense() const;
  // Reverses H and W, which turns a convolution's filter into a cross-correlation's.
  void flip();
};

// Reads the descriptor of the tensor at that port. Throws Refusal if it is missing or of a kind that no op
// takes.
Layout layout_of(const ConstPack& pack, core::Port port);

// The same, and it has to agree with what an op wants there.
Layout checked_layout(const ConstPack& pack, const core::Op& op, const core::PortInfo& wanted);

}  // namespace twinfuse::shim
