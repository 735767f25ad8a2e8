// Which instructions may run on a side stream, and for how long.
#pragma once

#include <cstddef>
#include <vector>

#include "compat/select/choice.hpp"

namespace twinfuse::layers {

// For each instruction, the first one that has to wait for it. That is the next one, unless it is a weight
// gradient that can overlap what follows. Weight gradients are joined in order, with at most
// SideStream::kMostOpen of them open, and right after the next exchange at the latest. This holds whichever
// instructions a call skips.
std::vector<std::size_t> plan_joins(const std::vector<compat::Instruction>& instructions,
                                    const std::vector<std::vector<core::TensorId>>& reads,
                                    const std::vector<std::vector<core::TensorId>>& writes);

}  // namespace twinfuse::layers
