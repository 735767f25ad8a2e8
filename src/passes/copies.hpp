// The fusion rule that does away with the copies of a concatenation or a split. The narrow tensor becomes a
// slice of the wide one, in every step that touches it.
#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// As fuse().
void fuse_copies(Lowered& lowered, bool across_members, const Accept& accept);

}  // namespace twinfuse::layers
