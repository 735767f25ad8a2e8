#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// A squeeze-excite pools a batch norm's result, and multiplies it by a factor for each image and channel.
// These rules do without that result and its gradient, and with fewer passes over the norm's input.
void fuse_squeeze_excite(Lowered& lowered, bool across_members, const Accept& accept);

}  // namespace twinfuse::layers
