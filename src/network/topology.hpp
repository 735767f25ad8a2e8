// Who reads each value, and the patterns of nodes that can share an op. No pattern leaves its block.
#pragma once

#include <utility>

#include "network/network.hpp"

namespace twinfuse::core {

// What follows a batch norm and can run in the same op. Each is kNoNode if there is none.
struct NormTail {
  NodeId add = kNoNode;
  NodeId partner = kNoNode;  // A batch norm that gives the add its other operand.
  NodeId relu = kNoNode;
};

// Every function takes kNoNode, and gives it where the pattern is absent.
class Topology {
 public:
  explicit Topology(const Network& network);

  // How often nodes read the value. The network's output counts once more.
  int uses(NodeId value) const { return uses_[value]; }
  // Whether it is a block's input or output, and so has to be a tensor of its own, as does its gradient.
  bool is_boundary(NodeId value) const;
  // The one node that reads a value which is no boundary.
  NodeId sole_user(NodeId value) const;

  // The convolution that only this batch norm reads, and the other way round.
  NodeId conv_before(NodeId norm) const;
  NodeId norm_after(NodeId conv) const;
  // First the operand whose op may take in the other.
  std::pair<NodeId, NodeId> operands(NodeId add) const;
  NormTail tail_of(NodeId norm) const;
  // Whether it is another norm's partner.
  bool is_partner(NodeId norm) const;
  // For norm -> ReLU -> convolution -> norm, with no other readers: the second norm, and the first.
  NodeId next_norm(NodeId norm) const;
  NodeId previous_norm(NodeId norm) const;

 private:
  template <class Kind>
  NodeId only(NodeId node) const {
    return network_.as<Kind>(node) != nullptr ? node : kNoNode;
  }
  // The node's first input, if nothing else reads that.
  NodeId sole_input(NodeId node) const;

  const Network& network_;
  std::vector<int> uses_;
  std::vector<NodeId> last_user_;
};

}  // namespace twinfuse::core
