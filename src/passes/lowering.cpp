#include "passes/lowering.hpp"

#include <algorithm>

#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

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
  out.x = writer.place(Network::kInput);
  for (const Block& block : network.blocks()) {
    writer.write(block);
    out.member_of_step.resize(draft.program.steps.size(), out.members.size());
    const std::size_t first = draft.first_parameter[block.first];
    out.members.push_back({.path = block.path,
                           .input = draft.shapes[block.first - 1],
                           .output = draft.shapes[block.end - 1],
                           .x = writer.place(block.first - 1),
                           .first_parameter = first,
                           .parameter_count = draft.first_parameter[block.end] - first,
                           .has_batch_norm = !network.all<core::BatchNormalize>(block).empty(),
                           .ends_in_relu = network.as<core::Relu>(block.end - 1) != nullptr});
  }
  out.y = writer.place(network.output());
  if (network.has_residual()) out.z = writer.place(network.residual());
  out.forward_steps = draft.program.steps.size();
}

void write_backward(Draft& draft, Lowered& out) {
  const Network& network = draft.network;
  core::BackwardWriter writer(draft);
  out.dy = writer.gradient_of(network.output());
  for (std::size_t i = network.blocks().size(); i-- > 0;) {
    out.members[i].dy = writer.gradient_of(network.blocks()[i].end - 1);
    writer.write(network.blocks()[i]);
    out.member_of_step.resize(draft.program.steps.size(), i);
  }
  out.dx = writer.gradient_of(Network::kInput);
  if (network.has_residual()) out.dz = writer.gradient_of(network.residual());
  for (core::NodeId node = 0; node <= network.output(); ++node) {
    if (const std::optional<Decider>& each = draft.saved[node].decider)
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
  out.program = std::move(draft.program);
  out.parameters = std::move(draft.parameters);
  out.gradients = std::move(draft.gradients);
  return out;
}

}  // namespace twinfuse::layers
