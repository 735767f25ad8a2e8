// Fusion across the members of a sequence: rewrites of the steps on both sides of a boundary.
#pragma once

#include "passes/lowering.hpp"

namespace twinfuse::layers {

// The same work, as the members wrote it and as one.
struct Junction {
  std::vector<core::Op> apart, fused;
};

// Asks `fuse` about each junction, in an order that depends on the layer and the earlier answers but not on
// sizes. It notes in each Member what became of its x and dy.
void fuse_junctions(Lowered& lowered, const std::function<bool(const Junction&)>& fuse);

}  // namespace twinfuse::layers
