// The builders that no public class stands for.
#pragma once

#include "network/network.hpp"

namespace twinfuse::core {

// The ConvBias that a ConvBn folds into. Throws for any other layer.
Layer folded(const Layer& conv_bn);

}  // namespace twinfuse::core
