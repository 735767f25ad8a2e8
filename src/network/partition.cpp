#include "network/partition.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {
namespace {

// The search lowers a block once for each form of each of its norms.
constexpr int kLongBlock = 48;

template <class... Kinds>
bool is_any(const Network& network, NodeId node) {
  return (... || (network.as<Kinds>(node) != nullptr));
}

// Whether the value's one reader may become a stage of its op.
bool joins_reader(const Network& network, const Topology& topology, NodeId value) {
  return is_any<Conv, ConvTranspose, BatchNormalize, AddBias, ScaleChannels, Multiply, Add, Activate>(
             network, value) &&
         is_any<BatchNormalize, ScaleChannels, Multiply, Add, Activate>(network, topology.sole_user(value));
}

// Whether a norm's activation is best fused within a block: the rules that cross one know only a ReLU.
bool stays_with_readers(const Network& network, const Topology& topology, NodeId value) {
  const Activate* const activation = network.as<Activate>(value);
  return activation != nullptr &&
         network.as<BatchNormalize>(network.nodes()[value].inputs.front()) != nullptr &&
         (topology.uses(value) == 1 || topology.is_split(value) || !activation->stage.is_relu_or_none());
}

// Whether a squeeze-excite starts on a norm's result. Its rules do not cross blocks.
bool is_squeezed(const Network& network, const Topology& topology, NodeId value) {
  const NodeId normed =
      network.as<Activate>(value) != nullptr ? network.nodes()[value].inputs.front() : value;
  return network.as<BatchNormalize>(normed) != nullptr && topology.uses(value) == 2 &&
         network.as<PoolGlobal>(value + 1) != nullptr;
}

void add_cuts(const Network& network, const Topology& topology, const Block& block,
              std::vector<NodeId>& cuts) {
  // A value that is read again soon is a residual branch's, and one that is read much later is a long skip's.
  std::map<NodeId, NodeId> latest;
  std::vector<int> spanning(block.end - block.first + 1);
  for (NodeId node = block.first; node < block.end; ++node) {
    for (const NodeId input : network.nodes()[node].inputs) {
      const bool unread = network.as<Input>(input) != nullptr && !latest.contains(input);
      const NodeId from = unread ? node : std::max(input + 2, latest.contains(input) ? latest[input] + 1 : 0);
      latest[input] = node;
      if (from > node || unread || node - from >= kLongBlock) continue;
      ++spanning[from - block.first];
      --spanning[node + 1 - block.first];
    }
  }
  int open = 0, length = 0;
  for (NodeId node = block.first; node < block.end; ++node) {
    open += spanning[node - block.first];
    const bool suits = (open == 0 && !stays_with_readers(network, topology, node - 1) &&
                        !is_squeezed(network, topology, node - 1)) ||
                       length >= kLongBlock;
    const bool after_input = network.as<Input>(node - 1) != nullptr;
    if (length > 0 && !after_input &&
        ((suits && !joins_reader(network, topology, node - 1)) || length >= 2 * kLongBlock)) {
      cuts.push_back(node);
      length = 0;
    }
    length += network.as<Input>(node) == nullptr ? 1 : 0;
  }
}

}  // namespace

Network partitioned(Network network) {
  network.isolate_outputs();
  const Topology topology(network);
  std::vector<NodeId> cuts;
  for (const Block& block : network.blocks()) {
    if (block.kind == LayerKind::kNetwork) add_cuts(network, topology, block, cuts);
  }
  network.cut_before(cuts);
  return network;
}

Parts::Parts(const Network& network, const Shape& input, bool input_gradient, bool synchronized)
    : network_(network),
      topology_(network),
      shapes_(shapes(network, input, synchronized)),
      wanted_(wanted_values(network, input_gradient)) {}

// What the nodes read and do not compute, in the order of its first use. A residual is no such value.
std::vector<NodeId> Parts::sources(NodeId first, NodeId end) const {
  std::vector<NodeId> found;
  for (NodeId node = first; node < end; ++node) {
    for (const NodeId input : network_.nodes()[node].inputs) {
      const bool given =
          input < first || (network_.as<Input>(input) != nullptr && input != network_.residual());
      if (given && std::ranges::count(found, input) == 0) found.push_back(input);
    }
  }
  return found;
}

Part Parts::take(std::size_t first, std::size_t end, bool passing) const {
  const NodeId begin = network_.blocks()[first].first, stop = network_.blocks()[end - 1].end;
  const bool several = end - first > 1;
  const std::vector<NodeId> given = sources(begin, stop);
  const Shape& input = shapes_[given.front()];
  Part part{Network(several ? LayerKind::kNetwork : network_.blocks()[first].kind, input[3]), input,
            wanted_[given.front()], given};
  const auto size_of = [&](NodeId value) {
    return Size2(static_cast<int>(shapes_[value][1]), static_cast<int>(shapes_[value][2]));
  };

  std::map<NodeId, NodeId> copies{{given.front(), Network::kInput}};
  for (const NodeId source : std::span(given).subspan(1)) {
    copies[source] = part.network.add(Input{shapes_[source][3], size_of(source), 1, wanted_[source]},
                                      network_.as<Input>(source) != nullptr && source != Network::kInput
                                          ? network_.nodes()[source].name
                                          : text("input@", source),
                                      {}, Network::kInput);
  }
  for (NodeId id = begin; id < stop; ++id) {
    Node node = network_.nodes()[id];
    if (id == network_.residual()) {
      copies[id] = part.network.add_residual();
      part.origins.push_back(id);
    }
    if (network_.as<Input>(id) != nullptr) continue;
    for (NodeId& each : node.inputs) each = copies.at(each);
    if (network_.as<Identity>(id) != nullptr) {  // It is not the part's, but its plan's.
      copies[id] = node.inputs.front();
      continue;
    }
    if (auto* const upsample = std::get_if<Upsample>(&node.primitive))
      *upsample = {upsample->method, 1, size_of(id)};
    copies[id] = part.network.add(node.primitive, several ? text("n", id) : node.name, node.inputs);
  }
  const auto add_output = [&](NodeId value) {
    part.network.add_output({copies.at(value), text("output@", value)});
    part.origins.push_back(value);
  };
  for (NodeId id = begin; id < stop; ++id) {
    if (network_.as<Input>(id) == nullptr && topology_.is_read_from(id, stop)) add_output(id);
  }
  for (const NodeId source : given) {
    if (passing && wanted_[source] && topology_.is_read_from(source, stop)) add_output(source);
  }
  return part;
}

}  // namespace twinfuse::core
