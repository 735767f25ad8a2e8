#pragma once

#include <iosfwd>

#include "train_demo/device.hpp"
#include "twinfuse/spec.hpp"

namespace bench {

// Medians of eager calls, in microseconds.
struct LayerTimes {
  double forward = 0;  // In eval mode.
  double forward_backward = 0;
};

// Backward gives dx and each parameter's gradient, except those of a frozen batch norm.
// Each plan's report goes to `explain`, unless that is null.
LayerTimes time_layer(const train::Device& device, const twinfuse::Spec& spec, std::ostream* explain);

// Forward and backward in training mode, with dx and f32 gradients of all parameters, replayed as a CUDA
// graph. Gives the median in microseconds.
double time_block(const train::Device& device, const twinfuse::Spec& spec, std::ostream* explain);

}  // namespace bench
