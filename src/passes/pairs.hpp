// Pairs of steps that one kernel may run, so that a tensor they share is read from memory once less.
#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// A pair stands in the place of its earlier step.
void fuse_pairs(Lowered& lowered, const Accept& accept);

}  // namespace twinfuse::layers
