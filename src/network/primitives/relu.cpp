#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

bool takes_relu(const OpenOp* open) {
  return open != nullptr && !open->op.has_relu() &&
         (!open->op.is_convolution() || open->op.epilogue.affine != Affine::kNone);
}

// How the decisions reach the backward pass. Gate::kNone leaves them to the signs of y.
Gate gate_of(const Writer& out, NodeId relu, const OpenOp& host) {
  if (!out.settings().backward || host.norm == kNoNode || out.form(host.norm) == Form::kEpilogue)
    return Gate::kNone;
  // With a shortcut, the ReLU's input does not follow from the batch norm's alone.
  return host.op.epilogue.residual != Residual::kNone || out.settings().plain ? out.mask_format(relu)
                                                                     : Gate::kRecompute;
}

}  // namespace

Shape Relu::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> Relu::parameters() const { return {}; }

void Relu::forward(ForwardWriter& out, NodeId node) const {
  const NodeId x = out.input(node);
  Saved& saved = out.saved(node);
  saved.joined = takes_relu(out.open(x));
  OpenOp host = saved.joined ? out.take(x) : out.copy(node, x);
  host.op.epilogue.activation = kRelu;
  Decider& decider = saved.decider.emplace(
      Decider{out.on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.activation = gated_relu(gate_of(out, node, host))}})});
  Op& gate = decider.op;
  if (gate.has_mask()) {
    host.op.set_activation(gate.activation());
    host.tensors[kMask] = out.new_tensor(mask_bytes(gate.gate(), gate.shape.rows(), gate.shape.c));
  }
  decider.tensors = host.tensors.with({{kY, out.place(node)}});
  if (!out.settings().plain || !out.settings().backward || gate.has_mask()) return out.define(node, host);
  gate.set_activation(gated_relu(Gate::kBits));
  decider.tensors =
      out.add(host.node, out.on(node, {.kind = OpKind::kActivationMask, .epilogue = {.activation = gate.activation()}}), out.close(node, host));
}

void Relu::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const Saved& saved = out.saved(node);
  const Decider& decider = saved.decider.value();  // NOLINT(bugprone-unchecked-optional-access)
  const Gradient before{gradient.dy, decider.op.gate() == Gate::kNone ? Gate::kBits : decider.op.gate(),
                        decider.tensors};
  if (saved.joined) return out.hand_on(x, before);
  out.deliver(node, x, out.gated(node, before, x));
}

}  // namespace twinfuse::core
