#include "passes/lowering.hpp"

#include <algorithm>

#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/terminals.hpp"

namespace twinfuse::layers {
namespace {

using core::Block;
using core::Draft;
using core::Network;

std::vector<core::NodeChoice> node_choices(const std::vector<Forms>& forms) {
  std::vector<core::NodeChoice> all(1);  // The input belongs to no block.
  for (const Forms& each : forms) std::ranges::copy(each.choices(), std::back_inserter(all));
  return all;
}

void write_forward(Draft& draft, Lowered& out) {
  const Network& network = draft.network;
  core::ForwardWriter writer(draft);
  for (const Block& block : network.blocks()) {
    writer.write(block);
    out.member_of_step.resize(draft.program.steps.size(), out.members.size());
    const std::size_t first = draft.first_parameter[block.first];
    out.members.push_back(
        {first, draft.first_parameter[block.end] - first, !network.all<core::BatchNormalize>(block).empty()});
  }
  for (core::NodeId node = 0; node <= network.last(); ++node) {
    if (draft.topology.is_boundary(node)) out.crossings[node].value.tensor = writer.place(node);
  }
  out.forward_steps = draft.program.steps.size();
}

void write_backward(Draft& draft, Lowered& out) {
  const Network& network = draft.network;
  core::BackwardWriter writer(draft);
  for (std::size_t i = network.blocks().size(); i-- > 0;) {
    writer.write(network.blocks()[i]);
    out.member_of_step.resize(draft.program.steps.size(), i);
  }
  for (auto& [node, crossing] : out.crossings) crossing.gradient.tensor = writer.gradient_of(node);
  for (core::NodeId node = 0; node <= network.last(); ++node) {
    const std::optional<Decider>& each = draft.saved[node].decider;
    if (!each) continue;
    if (draft.topology.is_boundary(node) && draft.topology.only_relu(node) == node)
      out.crossings[node].relu = out.deciders.size();
    out.deciders.push_back({each->op, each->tensors, network.nodes()[node].block});
  }
}

}  // namespace

Lowered lower(const Network& network, const Shape& input, const Settings& settings,
              const std::vector<Forms>& forms) {
  Draft draft(network, input, settings, node_choices(forms));
  Lowered out;
  write_forward(draft, out);
  if (settings.backward) write_backward(draft, out);
  for (const core::Terminal& terminal : core::terminals(network)) {
    const Crossing& crossing = out.crossings.at(terminal.node);
    out.external.insert({crossing.value.tensor, crossing.gradient.tensor});
  }
  out.external.erase(kNoTensor);  // A terminal may have no gradient.
  out.program = std::move(draft.program);
  out.parameters = std::move(draft.parameters);
  out.gradients = std::move(draft.gradients);
  return out;
}

}  // namespace twinfuse::layers
