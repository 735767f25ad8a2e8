#pragma once

#include <string>

#include "core/device.hpp"
#include "core/op.hpp"

namespace twinfuse::compat {

// The largest |mean| / deviation at which each of cuDNN's forms still keeps a batch norm's output to about
// 1%. The Gram form cancels as raw sums do, and has their range for what its pivots leave of the mean.
inline constexpr double kHalfScaleRange = 16, kRawSumRange = 128;

// After a kFinalize op: a sentence if a channel's statistics are too much for the forms that it uses, else
// empty.
std::string out_of_range(const core::Op& op, const core::Args& args, core::Device& device, Stream stream);

}  // namespace twinfuse::compat
