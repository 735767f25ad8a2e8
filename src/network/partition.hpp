// Cutting a network that was built by hand into blocks, and taking blocks out of any network.
#pragma once

#include "network/topology.hpp"

namespace twinfuse::core {

// What is planned: each output has a node of its own, and no block is long. A cut goes where a residual
// branch has joined again, or where else no op could span it.
Network partitioned(Network network);

// Some blocks as a network of one block.
struct Part {
  Network network;
  Shape input;
  bool input_gradient;
  std::vector<NodeId> origins;  // For each of its terminals, the node in the whole.
};

class Parts {
 public:
  // `network` outlives this.
  Parts(const Network& network, const Shape& input, bool input_gradient, bool synchronized);

  // Of the blocks `first` to `end`. With `passing`, an input that later blocks read is an output too, so that
  // its gradient adds to theirs.
  Part take(std::size_t first, std::size_t end, bool passing = false) const;
  const Shape& shape(NodeId value) const { return shapes_[value]; }

 private:
  std::vector<NodeId> sources(NodeId first, NodeId end) const;

  const Network& network_;
  Topology topology_;
  std::vector<Shape> shapes_;
  std::vector<bool> wanted_;
};

}  // namespace twinfuse::core
