#pragma once

#include <string>

#include "train_demo/models.hpp"
#include "train_demo/parameters.hpp"

namespace train {

// The model that has exactly these tensors, perhaps without its head or with all its momentum. What tensors
// cannot tell is as usual for ImageNet. Refuses anything else, naming `file` and a tensor that does not fit.
Architecture recognize(const Tensors& tensors, const std::string& file);

}  // namespace train
