#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

// No convolution writes an activation's input beside its result.
bool takes_activation(const OpenOp* open, bool keeps_input) {
  return open != nullptr && !open->op.activation().present() &&
         (!open->op.is_convolution() || (open->op.epilogue.affine != Affine::kNone && !keeps_input));
}

// How the backward pass learns the derivative. Gate::kNone leaves a ReLU's to the signs of y.
Gate gate_of(const Writer& out, NodeId node, const OpenOp& host, bool is_relu) {
  if (!out.settings().backward) return Gate::kNone;
  const bool mixes = host.op.epilogue.residual != Residual::kNone || host.op.factor() != Factor::kNone;
  const bool has_norm = host.norm != kNoNode && out.form(host.norm) != Form::kEpilogue;
  if (has_norm && !mixes && !out.settings().plain) return Gate::kRecompute;
  if (!is_relu) return Gate::kInput;
  if (has_norm) return out.mask_format(node);
  return mixes && host.op.kind == OpKind::kCopy ? Gate::kBits : Gate::kNone;
}

}  // namespace

Shape Activate::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> Activate::parameters() const { return {}; }

void Activate::forward(ForwardWriter& out, NodeId node) const {
  const NodeId x = out.input(node);
  const bool is_relu = stage == kRelu;
  Saved& saved = out.saved(node);
  saved.joined = takes_activation(out.open(x), !is_relu && out.settings().backward);
  OpenOp host = saved.joined ? out.take(x) : out.copy(node, x);
  const ActivationStage gated = stage.with(gate_of(out, node, host, is_relu));
  saved.op = out.on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.activation = gated}});
  const bool writes_input = gated.has_input() && saved.joined;
  host.op.epilogue.activation = gated.has_mask() || writes_input ? gated : stage;
  if (gated.has_mask())
    host.tensors[kMask] = out.new_tensor(mask_bytes(gated.gate, saved.op.shape.rows(), saved.op.shape.c));
  if (gated.has_input()) host.tensors[kU] = writes_input ? out.new_tensor_like(node) : host.tensors[kX];
  saved.tensors = host.tensors.with({{kY, out.place(node)}});

  const bool decides = stage.kinks().count > 0;
  if (!decides || !out.settings().plain || !out.settings().backward) {
    out.define(node, host);
  } else if (out.close(node, host);
             !gated.has_mask()) {  // So a plain run's decisions come in the nodes' order.
    saved.op.epilogue.activation.gate = Gate::kBits;
    saved.tensors[kMask] =
        out.add(host.node, out.on(node, {.kind = OpKind::kActivationMask, .epilogue = saved.op.epilogue}),
                {{kY, saved.tensors[is_relu ? kY : kU]}})[kMask];
  }
  if (decides) saved.decider = Decider{saved.op, saved.tensors};
}

void Activate::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const Saved& saved = out.saved(node);
  Gradient before = gradient;
  before.gate = stage.with(saved.op.gate() == Gate::kNone ? Gate::kBits : saved.op.gate());
  before.decisions = saved.tensors;
  if (saved.joined) return out.hand_on(x, before);
  out.deliver(node, x, out.gated(node, before, x));
}

}  // namespace twinfuse::core
