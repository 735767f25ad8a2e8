#include "network/network.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace twinfuse::core {
namespace {

// For a Primitive, const or not.
auto* options_of(auto& primitive) {
  auto* const batch = std::get_if<BatchNormalize>(&primitive);
  auto* const layer = std::get_if<LayerNormalize>(&primitive);
  if (batch != nullptr) return &batch->options;
  return layer != nullptr ? &layer->options : nullptr;
}

}  // namespace

const BnOptions* Node::norm_options() const { return options_of(primitive); }

Network::Network(LayerKind kind, std::int64_t in_channels)
    : blocks_{{kind, in_channels}}, in_channels_(in_channels), is_sequence_(false) {}

NodeId Network::add(Primitive primitive, std::string name, std::vector<NodeId> inputs) {
  nodes_.push_back({primitive, std::move(name), std::move(inputs), blocks_.size() - 1});
  ++blocks_.back().end;
  return output();
}

NodeId Network::add_residual() { return residual_ = add(Input{}, "", {}); }

void Network::copy_block(const Network& from, const Block& block, std::string path) {
  const NodeId first = output() + 1, shift = first - block.first;
  blocks_.push_back({block.kind, block.in_channels, std::move(path), first, first});
  for (const Node& node : from.nodes(block)) {
    std::vector<NodeId> inputs = node.inputs;
    for (NodeId& input : inputs) input += shift;
    const NodeId copy = add(node.primitive, node.name, std::move(inputs));
    if (copy - shift == from.residual_) residual_ = copy;
  }
}

void Network::append(const std::string& name, const Network& member) {
  require(!member.has_residual(), "The member '", name,
          "' takes a residual, which a sequence cannot pass to it. Use a block, or plan the layer alone.");
  std::set<std::string> names;
  for (const ParameterInfo& parameter : parameters(member)) {
    const std::string full = join_path(name, parameter.name);
    require(!appended_names_.contains(full), "Two members of the sequence have a parameter named '", full,
            "'. Give them different names.");
    names.insert(full);
  }
  appended_names_.merge(names);
  ++member_count_;
  for (const Block& block : member.blocks_) copy_block(member, block, join_path(name, block.path));
  // Pooling keeps the channel count, so the first member that names one decides.
  if (in_channels_ == 0) in_channels_ = member.in_channels_;
}

Network Network::slice(std::size_t first, std::size_t end, std::int64_t channels) const {
  Network part;
  part.in_channels_ = channels;
  part.is_sequence_ = end - first > 1;
  for (std::size_t i = first; i < end; ++i)
    part.copy_block(*this, blocks_[i], part.is_sequence_ ? text(i - first) : "");
  return part;
}

int Network::set_mode(Mode mode, std::string_view path) {
  int count = 0;
  for (NodeId node = 0; node <= output(); ++node) {
    BnOptions* const options = options_of(nodes_[node].primitive);
    if (options == nullptr || !at_or_below(this->path(node), path)) continue;
    options->mode = mode;
    ++count;
  }
  return count;
}

std::span<const Node> Network::nodes(const Block& block) const {
  return std::span(nodes_).subspan(block.first, block.end - block.first);
}

std::string Network::path(NodeId node) const {
  return node == kInput ? "" : join_path(blocks_[nodes_[node].block].path, nodes_[node].name);
}

std::vector<ParameterInfo> parameters(const Network& network, NodeId node) {
  std::vector<ParameterInfo> own =
      std::visit([](const auto& each) { return each.parameters(); }, network.nodes()[node].primitive);
  for (ParameterInfo& each : own) each.name = join_path(network.path(node), each.name);
  return own;
}

std::vector<ParameterInfo> parameters(const Network& network) {
  std::vector<ParameterInfo> all;
  for (NodeId node = 0; node <= network.output(); ++node)
    std::ranges::move(parameters(network, node), std::back_inserter(all));
  return all;
}

bool has_backward(const Network& network) {
  return std::ranges::none_of(network.nodes(), [](const Node& node) {
    return node.norm_options() != nullptr && node.norm_options()->mode == Mode::kEval;
  });
}

}  // namespace twinfuse::core
