#include "network/terminals.hpp"

namespace twinfuse::core {
namespace {

using Role = Terminal::Role;
using ViewSpan = std::span<const TensorView>;

const TensorView& view_at(ViewSpan views, std::size_t index) {
  static const TensorView kAbsent;
  return index < views.size() ? views[index] : kAbsent;
}

ViewSpan alone(const TensorView& view) { return {&view, 1}; }

// `views` is in the order of Role.
const TensorView& view_of(const Terminal& terminal, const std::array<ViewSpan, 5>& views) {
  return view_at(views[static_cast<std::size_t>(terminal.role)], terminal.index);
}

}  // namespace

std::vector<Terminal> terminals(const Network& network) {
  std::vector<Terminal> all{{Role::kX, 0, Network::kInput, "x", "dx"}};
  if (network.has_residual()) all.push_back({Role::kZ, 0, network.residual(), "z", "dz"});
  std::size_t index = 0;
  for (NodeId node = 1; node <= network.last(); ++node) {
    const Input* const input = network.as<Input>(node);
    if (input == nullptr || node == network.residual()) continue;
    const std::string& name = network.nodes()[node].name;
    all.push_back({Role::kMoreInput, index++, node, name, kGradientPrefix + name, input->gradient});
  }
  const std::vector<Output> outputs = network.outputs();
  all.push_back({Role::kY, 0, outputs.front().node, "y", "dy"});
  for (std::size_t i = 1; i < outputs.size(); ++i)
    all.push_back(
        {Role::kMoreOutput, i - 1, outputs[i].node, outputs[i].name, kGradientPrefix + outputs[i].name});
  return all;
}

const TensorView& value_in(const ForwardArgs& args, const Terminal& terminal) {
  return view_of(terminal,
                 {alone(args.x), alone(args.z), args.more_inputs, alone(args.y), args.more_outputs});
}

const TensorView& value_in(const BackwardArgs& args, const Terminal& terminal) {
  return view_of(terminal, {alone(args.x), {}, args.more_inputs, alone(args.y), args.more_outputs});
}

const TensorView& gradient_in(const BackwardArgs& args, const Terminal& terminal) {
  return view_of(terminal, {alone(args.dx), alone(args.dz), args.more_input_gradients, alone(args.dy),
                            args.more_output_gradients});
}

TerminalViews::TerminalViews(const std::vector<Terminal>& all,
                             const std::function<TensorView(const std::string&)>& view) {
  for (const Terminal& terminal : all) {
    Views& own = by_role_[static_cast<std::size_t>(terminal.role)];
    own.values.push_back(view(terminal.name));
    own.gradients.push_back(terminal.has_gradient ? view(terminal.gradient_name) : TensorView{});
  }
}

ForwardArgs TerminalViews::forward() const {
  return {.x = of(Role::kX).values[0],
          .z = view_at(of(Role::kZ).values, 0),
          .y = of(Role::kY).values[0],
          .more_inputs = of(Role::kMoreInput).values,
          .more_outputs = of(Role::kMoreOutput).values};
}

BackwardArgs TerminalViews::backward() const {
  return {.x = of(Role::kX).values[0],
          .y = of(Role::kY).values[0],
          .dy = of(Role::kY).gradients[0],
          .dx = of(Role::kX).gradients[0],
          .dz = view_at(of(Role::kZ).gradients, 0),
          .more_inputs = of(Role::kMoreInput).values,
          .more_outputs = of(Role::kMoreOutput).values,
          .more_output_gradients = of(Role::kMoreOutput).gradients,
          .more_input_gradients = of(Role::kMoreInput).gradients};
}

}  // namespace twinfuse::core
