#pragma once

#include "legacy/ops.hpp"

namespace twinfuse::legacy {

// Adds cudnnConvolutionForward, BackwardData or BackwardFilter, once for each algorithm worth trying.
void add_classic(const CudnnPtr& cudnn, const Op& op, bool deterministic, core::Offer& offer);

}  // namespace twinfuse::legacy
