// Who reads each value, and the patterns of nodes that can share an op. No pattern leaves its block.
#pragma once

#include <utility>

#include "network/network.hpp"

namespace twinfuse::core {

// What follows a batch norm and can run in the same op. Each is kNoNode if there is none.
struct NormTail {
  NodeId add = kNoNode;      // There may be a product between the two.
  NodeId partner = kNoNode;  // A batch norm that gives the add its other operand.
  NodeId activation = kNoNode;
};

// Every function takes kNoNode, and gives it where the pattern is absent.
class Topology {
 public:
  explicit Topology(const Network& network);

  // How often nodes read the value. Being an output counts once more.
  int uses(NodeId value) const { return uses_[value]; }
  // Whether the caller reads it, or a node from `first` on.
  bool is_read_from(NodeId value, NodeId first) const { return last_user_[value] >= first; }
  // Whether it is an input or leaves its block, and so has to be a tensor of its own, as does its gradient.
  bool is_boundary(NodeId value) const;
  // The one node that reads a value which is no boundary.
  NodeId sole_user(NodeId value) const;

  // Whether its readers are slices in one block that hold each of its channels once.
  bool is_split(NodeId value) const { return split_[value]; }
  // kNoNode for any node but a ReLU.
  NodeId only_relu(NodeId node) const;

  // The convolution that only this batch norm reads, and the other way round.
  NodeId conv_before(NodeId norm) const;
  NodeId norm_after(NodeId conv) const;
  // First the operand whose op may take in the other.
  std::pair<NodeId, NodeId> operands(NodeId add) const;
  NormTail tail_of(NodeId norm) const;
  // Whether it is another norm's partner.
  bool is_partner(NodeId norm) const;
  // For norm -> activation -> convolution -> norm, with no other readers: the second norm, and the first.
  NodeId next_norm(NodeId norm) const;
  NodeId previous_norm(NodeId norm) const;

 private:
  template <class Kind>
  NodeId only(NodeId node) const {
    return network_.as<Kind>(node) != nullptr ? node : kNoNode;
  }
  // The node's first input, if nothing else reads that.
  NodeId sole_input(NodeId node) const;

  // The product that alone reads the value and multiplies it by something else; or else the value.
  NodeId after_factor(NodeId value) const;
  // The other way round.
  NodeId before_factor(NodeId value) const;
  void find_splits();

  const Network& network_;
  std::vector<int> uses_;
  std::vector<NodeId> last_user_;  // Beyond the last node for an output.
  std::vector<bool> split_;
};

}  // namespace twinfuse::core
