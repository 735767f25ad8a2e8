#pragma once

#include <span>
#include <string>

#include "train_demo/saving/metrics.hpp"

namespace train {

// An SVG of the loss, the test accuracy and the distance between the backends, over the steps.
std::string draw_chart(std::span<const Metrics> metrics);

}  // namespace train
