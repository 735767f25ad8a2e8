#include "network/topology.hpp"

namespace twinfuse::core {

Topology::Topology(const Network& network)
    : network_(network), uses_(network.nodes().size()), last_user_(uses_.size(), kNoNode) {
  for (NodeId node = 0; node <= network.output(); ++node) {
    for (const NodeId input : network.nodes()[node].inputs) {
      ++uses_[input];
      last_user_[input] = node;
    }
  }
  ++uses_.back();
}

bool Topology::is_boundary(NodeId value) const {
  return network_.as<Input>(value) != nullptr ||
         network_.blocks()[network_.nodes()[value].block].end == value + 1;
}

NodeId Topology::sole_user(NodeId value) const {
  return value != kNoNode && uses_[value] == 1 && !is_boundary(value) ? last_user_[value] : kNoNode;
}

NodeId Topology::sole_input(NodeId node) const {
  if (node == kNoNode) return kNoNode;
  const NodeId input = network_.nodes()[node].inputs.front();
  return sole_user(input) == node ? input : kNoNode;
}

NodeId Topology::conv_before(NodeId norm) const {
  const NodeId conv = only<Conv>(sole_input(only<BatchNormalize>(norm)));
  return conv != kNoNode && network_.as<Conv>(conv)->alpha == 1 ? conv : kNoNode;
}

NodeId Topology::norm_after(NodeId conv) const {
  const NodeId norm = sole_user(conv);
  return conv_before(norm) != kNoNode ? norm : kNoNode;
}

std::pair<NodeId, NodeId> Topology::operands(NodeId add) const {
  const NodeId first = network_.nodes()[add].inputs[0], second = network_.nodes()[add].inputs[1];
  const auto is_own_norm = [&](NodeId node) { return sole_user(only<BatchNormalize>(node)) == add; };
  const bool swap = network_.as<Add>(add)->alpha == 1 && !is_own_norm(first) && is_own_norm(second);
  return swap ? std::pair(second, first) : std::pair(first, second);
}

NormTail Topology::tail_of(NodeId norm) const {
  const NodeId user = sole_user(only<BatchNormalize>(norm));
  const Add* const add = network_.as<Add>(user);
  if (add == nullptr || add->alpha != 1 || operands(user).first != norm) return {.relu = only<Relu>(user)};
  const NodeId other = only<BatchNormalize>(operands(user).second);
  return {user, sole_user(other) == user ? other : kNoNode, only<Relu>(sole_user(user))};
}

bool Topology::is_partner(NodeId norm) const {
  const NodeId add = only<Add>(sole_user(norm));
  return add != kNoNode && tail_of(operands(add).first).partner == norm;
}

NodeId Topology::next_norm(NodeId norm) const {
  return norm_after(sole_user(only<Relu>(sole_user(only<BatchNormalize>(norm)))));
}

NodeId Topology::previous_norm(NodeId norm) const {
  return only<BatchNormalize>(sole_input(only<Relu>(sole_input(conv_before(norm)))));
}

}  // namespace twinfuse::core
