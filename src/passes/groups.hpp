// Pairs of steps that one kernel may run, so that a tensor they share is read from memory once less.
#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// The last part of fuse(). A group stands in the place of its earlier step.
void fuse_groups(Lowered& lowered, const Accept& accept);

}  // namespace twinfuse::layers
