#include "network/network.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/text.hpp"
#include "network/terminals.hpp"
#include "network/topology.hpp"

namespace twinfuse::core {
namespace {

// For a Primitive, const or not.
auto* options_of(auto& primitive) {
  auto* const batch = std::get_if<BatchNormalize>(&primitive);
  auto* const layer = std::get_if<LayerNormalize>(&primitive);
  if (batch != nullptr) return &batch->options;
  return layer != nullptr ? &layer->options : nullptr;
}

std::uint64_t new_stamp() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

std::int64_t channels_of(const std::vector<Node>& nodes, const Node& node) {
  if (const auto* each = std::get_if<Conv>(&node.primitive)) return each->window.k;
  if (const auto* each = std::get_if<ConvTranspose>(&node.primitive)) return each->window.c;
  if (const auto* each = std::get_if<SliceChannels>(&node.primitive)) return each->count;
  if (const auto* each = std::get_if<Input>(&node.primitive))
    return each->channels > 0 ? each->channels : nodes[node.like].channels;
  if (!std::holds_alternative<Concat>(node.primitive)) return nodes[node.inputs.front()].channels;
  std::int64_t sum = 0;
  for (const NodeId input : node.inputs) sum += nodes[input].channels;
  return sum;
}

}  // namespace

const char* Node::word() const {
  return std::visit([](const auto& each) { return each.kWord; }, primitive);
}

const BnOptions* Node::norm_options() const { return options_of(primitive); }

Network::Network(LayerKind kind, std::int64_t in_channels)
    : nodes_{{.primitive = Input{}, .channels = in_channels, .stamp = new_stamp()}},
      blocks_{{kind, in_channels}},
      in_channels_(in_channels),
      is_sequence_(false) {}

NodeId Network::add(Primitive primitive, std::string name, std::vector<NodeId> inputs, NodeId like) {
  Node node{primitive, std::move(name), std::move(inputs), like, blocks_.size() - 1, 0, new_stamp()};
  node.channels = channels_of(nodes_, node);
  if (!is_sequence_ && !node.name.empty()) named_.emplace(node.name, last() + 1);
  if (std::holds_alternative<Input>(primitive)) tensor_names_.insert(node.name);
  nodes_.push_back(std::move(node));
  ++blocks_.back().end;
  for (ParameterInfo& parameter : parameters(*this, last())) tensor_names_.insert(std::move(parameter.name));
  return last();
}

void Network::rename(NodeId node, std::string name) {
  named_.emplace(name, node);
  nodes_[node].name = std::move(name);
}

void Network::add_output(Output output) {
  tensor_names_.insert(output.name);
  outputs_.push_back(std::move(output));
}

NodeId Network::add_residual() { return residual_ = add(Input{}, "", {}, last()); }

void Network::copy_block(const Network& from, const Block& block, std::string path) {
  const NodeId first = last() + 1, shift = first - block.first;
  blocks_.push_back({block.kind, block.in_channels, std::move(path), first, first, first - 1});
  for (const Node& node : from.nodes(block)) {
    std::vector<NodeId> inputs = node.inputs;
    for (NodeId& input : inputs) input += shift;
    add(node.primitive, node.name, std::move(inputs), node.like == kNoNode ? kNoNode : node.like + shift);
  }
}

void Network::append(const std::string& name, const Network& member) {
  require(!member.has_residual(), "The member '", name,
          "' takes a residual, which a sequence cannot pass to it. Use a block, or plan the layer alone.");
  require_whole(member);
  require(member.blocks().empty() || member.last() > kInput, "The member '", name, "' has no nodes.");
  require(
      terminals(member).size() == 2, "The member '", name,
      "' has several inputs or outputs, which a sequence cannot pass on. Build the whole as one Network.");
  for (const ParameterInfo& parameter : parameters(member)) {
    const std::string full = join_path(name, parameter.name);
    require(!names_tensor(full), "Two members of the sequence have a parameter named '", full,
            "'. Give them different names.");
  }
  ++member_count_;
  for (const Block& block : member.blocks_) copy_block(member, block, join_path(name, block.path));
  // Pooling keeps the channel count, so the first member that names one decides.
  if (in_channels_ == 0) in_channels_ = member.in_channels_;
}

void Network::isolate_outputs() {
  const Topology topology(*this);
  for (Output& output : outputs_) {
    const NodeId node = output.node;
    if (topology.uses(node) > 1 || as<Input>(node) != nullptr) output.node = add(Identity{}, "", {node});
  }
}

void Network::cut_before(const std::vector<NodeId>& starts) {
  auto next = starts.begin();
  for (const Block& whole : std::exchange(blocks_, {})) {
    blocks_.push_back(whole);
    for (; next != starts.end() && *next < whole.end; ++next) {
      blocks_.back().end = *next;
      blocks_.push_back({whole.kind, 0, whole.path, *next, whole.end, whole.origin});
    }
  }
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    for (NodeId node = blocks_[i].first; node < blocks_[i].end; ++node) nodes_[node].block = i;
  }
}

int Network::set_mode(Mode mode, std::string_view path) {
  int count = 0;
  for (NodeId node = 0; node <= last(); ++node) {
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

std::string Network::label(NodeId node) const {
  if (node == kInput) return "x";
  const Block& block = blocks_[nodes_[node].block];
  if (block.kind != LayerKind::kNetwork || !nodes_[node].name.empty()) return path(node);
  return join_path(block.path, text(nodes_[node].word(), "@", node - block.origin));
}

std::string Network::label(const Block& block) const {
  if (block.kind != LayerKind::kNetwork) return block.path;
  NodeId node = block.first;
  while (node + 1 < block.end && parameters(*this, node).empty()) ++node;
  return label(node);
}

NodeId Network::named(const std::string& name) const {
  const auto found = named_.find(name);
  return found == named_.end() ? kNoNode : found->second;
}

std::vector<ParameterInfo> parameters(const Network& network, NodeId node) {
  std::vector<ParameterInfo> own =
      std::visit([](const auto& each) { return each.parameters(); }, network.nodes()[node].primitive);
  for (ParameterInfo& each : own) each.name = join_path(network.path(node), each.name);
  return own;
}

std::vector<ParameterInfo> parameters(const Network& network) {
  std::vector<ParameterInfo> all;
  for (NodeId node = 0; node <= network.last(); ++node)
    std::ranges::move(parameters(network, node), std::back_inserter(all));
  return all;
}

void require_whole(const Network& network) {
  require(network.last() > Network::kInput || network.declares_outputs() || network.blocks().empty(),
          "The network is empty; add a node to it.");
  std::vector<bool> used(network.nodes().size());
  for (const Output& output : network.outputs()) used[output.node] = true;
  for (NodeId node = network.last(); node >= 0; --node) {
    if (!used[node])
      fail(ErrorCode::kInvalidArgument, "Nothing reads the node '", network.label(node),
           "'. Use it, make it an output, or leave it out.");
    for (const NodeId input : network.nodes()[node].inputs) used[input] = true;
  }
}

std::vector<bool> wanted_values(const Network& network, bool input_gradient) {
  std::vector<bool> wanted{input_gradient};
  for (NodeId node = 1; node <= network.last(); ++node) {
    const Input* const input = network.as<Input>(node);
    wanted.push_back(
        (input != nullptr && input->gradient) ||
        std::ranges::any_of(network.nodes()[node].inputs, [&](NodeId each) { return wanted[each]; }) ||
        std::ranges::any_of(parameters(network, node), &ParameterInfo::trainable));
  }
  return wanted;
}

bool has_backward(const Network& network) {
  return std::ranges::none_of(network.nodes(), [](const Node& node) {
    return node.norm_options() != nullptr && node.norm_options()->mode == Mode::kEval;
  });
}

}  // namespace twinfuse::core
