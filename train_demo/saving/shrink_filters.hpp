#pragma once

#include <cstdint>

#include "train_demo/parameters.hpp"

namespace train {

// Before a batch norm a filter's length changes no output, but SGD turns the filter at a rate of one over its
// square. So this shortens each filter that is longer than torchvision starts it, and scales its running
// statistics to match. Takes the tensors of a recognized ResNet, and returns how many filters it shortened.
std::int64_t shrink_filters(Tensors& tensors);

}  // namespace train
