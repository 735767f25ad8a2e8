// The nodes of a network as spec text. Network::node reads one.
#pragma once

#include "network/spec_fields.hpp"

namespace twinfuse::core {

// One for each of the block's nodes, and then for the network's outputs.
Words node_texts(const Network& network, const Block& block);

}  // namespace twinfuse::core
