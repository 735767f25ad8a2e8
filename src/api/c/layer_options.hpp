#pragma once

#include "twinfuse/layer.hpp"
#include "twinfuse/twinfuse.h"

namespace twinfuse::c {

// Throws if an option is set that the kind does not take.
Layer make_layer(const twinfuse_layer_options& options);

}  // namespace twinfuse::c
