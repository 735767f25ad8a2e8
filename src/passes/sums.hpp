#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// The rules for a residual sum that lowering leaves a pass of its own, as in a pre-activation block.
void fuse_sums(Lowered& lowered, const Accept& accept);

// The convolution that makes a sum also takes its statistics, which may be the next member's.
void fuse_statistics_of_sums(Lowered& lowered, const Accept& accept);

}  // namespace twinfuse::layers
