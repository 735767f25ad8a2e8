#pragma once

#include <string>
#include <vector>

#include "passes/lowering.hpp"

namespace twinfuse::test {

// Every distinct op that some schedule of the layers can ask for, with all that they decompose into.
std::vector<core::Op> ops_of(const std::vector<std::string>& specs);

// The plain forms, but with the Gram form in each bottleneck that has it.
std::vector<layers::Forms> gram_forms(const core::Network& network, const layers::Settings& settings);

// Specs that between them reach every kind of op and every option of the layer classes, on `channels`
// channels.
std::vector<std::string> specs_of_every_kind(int channels, DType dtype);

// The same for the activations besides ReLU, and for the nodes that only a Network has.
std::vector<std::string> specs_of_every_activation(int channels, DType dtype);
std::vector<std::string> specs_of_every_node(int channels, DType dtype);
// Depthwise, grouped and narrow, each between two batch norms.
std::vector<std::string> specs_of_narrow_convolutions(DType dtype);
// Runs of residual blocks and single convolutions without groups, at sizes that fill no tile evenly.
std::vector<std::string> specs_of_dense_blocks(DType dtype);

// Of the first three lists.
std::vector<core::Op> every_op(int channels, DType dtype);

}  // namespace twinfuse::test
