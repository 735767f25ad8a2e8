// The shapes of a network's values. Each function throws, naming the layer, if something does not fit.
#pragma once

#include "network/network.hpp"

namespace twinfuse::core {

// How a message about the layer at `path` begins.
std::string subject(const std::string& path);

// `window` on an [N, H, W, C] input.
Geometry place(const Geometry& window, const Shape& input, const std::string& path);

// [N, H, W, C] of the network's input.
Shape input_shape(const Network& network, const InputShape& input);
// One for each node. A `synchronized` batch norm may have one value a channel.
std::vector<Shape> shapes(const Network& network, const Shape& input, bool synchronized = false);
Shape output_shape(const Network& network, const Shape& input, bool synchronized = false);

}  // namespace twinfuse::core
