#pragma once

#include <optional>

#include "ops/program.hpp"

namespace twinfuse::core {

// A fused op as simpler ones, which may decompose further; nothing for a basic op.
// Tensor i < kPortCount of the program is the op's port i, and the rest are temporaries.
std::optional<Program> decompose(const Op& op);

}  // namespace twinfuse::core
