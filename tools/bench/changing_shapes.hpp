#pragma once

#include <iosfwd>
#include <span>

#include "train_demo/device.hpp"

namespace bench {

// By the wall clock, in seconds. The parts add up to the total.
struct ShapesTimes {
  double total = 0;
  double first_plan = 0;
  double other_plans = 0;
  double steps = 0;  // With the growing of buffers.
};

// Forward, and backward to every conv weight, of a frozen-BN ResNet-50 with f32 weights on each input in
// turn. A size is planned when it first comes. The first plan's report goes to `explain`, unless that is
// null.
ShapesTimes time_changing_shapes(const train::Device& device, std::span<const twinfuse::InputShape> steps,
                                 std::ostream* explain);

}  // namespace bench
