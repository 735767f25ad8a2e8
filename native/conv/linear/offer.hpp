// Small linear layers, such as a squeeze-excite's. Launches take most of their time, so one kernel also runs
// the activation, its gradient or the bias gradient beside the product.
#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// From compute capability 8.0 on.
Kernels linear_kernels(const core::Op& op);

// `second` has no arguments unless the op is a pair.
void launch_linear(const Launch& first, const Launch& second);

}  // namespace twinfuse::native
