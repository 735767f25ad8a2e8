// The rules that attach a batch norm's ops to the convolutions beside them. See core::Attached.
#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// The last part of fuse(), since a step that has an op attached joins no pair.
void attach_norm_ops(Lowered& lowered, const Accept& accept);

// Whether a kBnApply may be attached to the op, to make its dy.
bool can_follow_bn_apply(const core::Op& op);

}  // namespace twinfuse::layers
