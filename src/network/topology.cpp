#include "network/topology.hpp"

#include <algorithm>

namespace twinfuse::core {

Topology::Topology(const Network& network)
    : network_(network), uses_(network.nodes().size()), last_user_(uses_.size(), kNoNode) {
  for (NodeId node = 0; node <= network.last(); ++node) {
    for (const NodeId input : network.nodes()[node].inputs) {
      ++uses_[input];
      last_user_[input] = node;
    }
  }
  for (const Output& output : network.outputs()) {
    ++uses_[output.node];
    last_user_[output.node] = network.last() + 1;
  }
  find_splits();
}

void Topology::find_splits() {
  std::map<NodeId, std::vector<NodeId>> slices;
  for (NodeId node = 0; node <= network_.last(); ++node) {
    if (only<SliceChannels>(node) != kNoNode) slices[network_.nodes()[node].inputs.front()].push_back(node);
  }
  split_.resize(uses_.size());
  for (auto& [value, parts] : slices) {
    std::ranges::sort(parts, {}, [&](NodeId part) { return network_.as<SliceChannels>(part)->first; });
    std::int64_t next = 0;
    const auto follows = [&, block = network_.nodes()[parts.front()].block](NodeId part) {
      const SliceChannels& slice = *network_.as<SliceChannels>(part);
      return network_.nodes()[part].block == block &&
             slice.first == std::exchange(next, slice.first + slice.count);
    };
    split_[value] = std::ssize(parts) == uses_[value] && std::ranges::all_of(parts, follows) &&
                    next == network_.nodes()[value].channels;
  }
}

bool Topology::is_boundary(NodeId value) const {
  return network_.as<Input>(value) != nullptr ||
         is_read_from(value, network_.blocks()[network_.nodes()[value].block].end);
}

NodeId Topology::only_relu(NodeId node) const {
  return only<Activate>(node) != kNoNode && network_.as<Activate>(node)->stage == kRelu ? node : kNoNode;
}

NodeId Topology::before_factor(NodeId value) const {
  return only<Multiply>(value) != kNoNode || only<ScaleChannels>(value) != kNoNode ? sole_input(value)
                                                                                   : value;
}

NodeId Topology::after_factor(NodeId value) const {
  return value != kNoNode && before_factor(sole_user(value)) == value ? sole_user(value) : value;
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
  const auto is_own_norm = [&](NodeId node) {
    return only<BatchNormalize>(before_factor(node)) != kNoNode && sole_user(node) == add;
  };
  // Only the first may have a factor.
  const auto rank = [&](NodeId node) {
    return is_own_norm(node) ? 2 + (before_factor(node) != node)
                             : sole_user(node) == add && before_factor(node) != node;
  };
  const bool swap = network_.as<Add>(add)->alpha == 1 && rank(second) > rank(first);
  return swap ? std::pair(second, first) : std::pair(first, second);
}

NormTail Topology::tail_of(NodeId norm) const {
  const NodeId scaled = after_factor(only<BatchNormalize>(norm)), user = sole_user(scaled);
  const Add* const add = network_.as<Add>(user);
  if (add == nullptr || add->alpha != 1 || operands(user).first != scaled)
    return {.activation = only<Activate>(user)};
  const NodeId other = only<BatchNormalize>(operands(user).second);
  return {user, sole_user(other) == user ? other : kNoNode, only<Activate>(sole_user(user))};
}

bool Topology::is_partner(NodeId norm) const {
  const NodeId add = only<Add>(sole_user(norm));
  return add != kNoNode && tail_of(before_factor(operands(add).first)).partner == norm;
}

NodeId Topology::next_norm(NodeId norm) const {
  return norm_after(sole_user(only<Activate>(sole_user(only<BatchNormalize>(norm)))));
}

NodeId Topology::previous_norm(NodeId norm) const {
  return only<BatchNormalize>(sole_input(only<Activate>(sole_input(conv_before(norm)))));
}

}  // namespace twinfuse::core
