// Multiply and ScaleChannels, which differ only in where the factor comes from.
#include "base/text.hpp"
#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

Factor factor_kind(const Shape& x, const Shape& factor) {
  if (factor == x) return Factor::kElement;
  if (factor == Shape{x[0], 1, 1, x[3]}) return Factor::kImageChannel;
  return factor == Shape{x[0], 1, 1, 1} ? Factor::kImage : Factor::kNone;
}

// The factor's gradient needs what it multiplies, which only a tail's input, scale and bias give again.
bool takes_factor(const OpenOp* open, Factor factor, bool differentiated) {
  if (open == nullptr || open->norm == kNoNode) return false;
  const Op& op = open->op;
  if (op.factor() != Factor::kNone || op.epilogue.residual != Residual::kNone) return false;
  if (op.activation().present()) return open->can_activate_first() && !differentiated;
  if (differentiated) return op.kind == OpKind::kTail && !op.half_scale && factor != Factor::kElement;
  return !op.is_convolution() || factor == Factor::kImage;
}

void write_product(ForwardWriter& out, NodeId node, Factor factor, TensorId factors, bool differentiated) {
  const NodeId x = out.input(node);
  const bool joined = takes_factor(out.open(x), factor, differentiated);
  OpenOp host = joined ? out.take(x) : out.copy(node, x);
  host.op.epilogue.factor = factor;
  host.op.epilogue.activates_first = host.op.activation().present();
  host.tensors[kFactor] = factors;
  out.saved(node) = {host.op, host.tensors, joined};
  out.define(node, host);
}

// Returns the factor's gradient, which goes to `into` unless that is kNoTensor.
TensorId write_both_gradients(BackwardWriter& out, NodeId node, const Gradient& gradient, TensorId into) {
  const NodeId x = out.input(node);
  const Saved& saved = out.saved(node);
  const Factor factor = saved.op.factor();
  const bool shared = gradient.fork != kNoNode && out.topology().uses(gradient.fork) == 1;
  const TensorId dy = out.gated(node, gradient, shared ? gradient.fork : kNoNode);
  out.deliver(node, gradient.fork, dy);
  const Binding tensors = saved.tensors.with({{kDy, dy}, {kDFactor, into}});
  if (factor == Factor::kElement) {
    if (out.wants(x)) out.deliver(node, x, out.multiplied(node, dy, factor, tensors[kFactor], x));
    const Op product = out.on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.factor = factor}});
    return out.add(node, product, {{kDy, dy}, {kFactor, tensors[kX]}, {kDx, into}})[kDx];
  }
  if (saved.joined || !out.wants(x)) {
    if (out.wants(x)) out.hand_on(x, {.dy = dy, .factor = factor, .factors = tensors[kFactor]});
    return out.add(
        node,
        out.on(node, {.kind = OpKind::kFactorGrad, .prologue = {.affine = saved.joined, .factor = factor}}),
        tensors)[kDFactor];
  }
  Op both = out.on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.factor = factor}});
  both.companion = {
      .link = Link::kDy, .kind = OpKind::kFactorGrad, .shape = both.shape, .prologue = {.factor = factor}};
  const Binding made = out.add(node, both, tensors.with({{kDx, out.claim(x)}}));
  out.deliver(node, x, made[kDx]);
  return made[kDFactor];
}

}  // namespace

Shape Multiply::shape(const ShapeQuery& query) const {
  const Shape &x = query.inputs[0], &factor = query.inputs[1];
  require(factor_kind(x, factor) != Factor::kNone, subject(query.path), " multiplies ", shape_text(x), " by ",
          shape_text(factor),
          ". The factor comes second, and has the same shape, or [N, 1, 1, C], or [N, 1, 1, 1].");
  return x;
}

std::vector<ParameterInfo> Multiply::parameters() const { return {}; }

void Multiply::forward(ForwardWriter& out, NodeId node) const {
  const NodeId factor = out.network().nodes()[node].inputs[1];
  write_product(out, node, factor_kind(out.shape(node), out.shape(factor)), out.tensor(factor),
                out.wants(factor));
}

void Multiply::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node), factor = out.network().nodes()[node].inputs[1];
  const Saved& saved = out.saved(node);
  if (out.wants(factor)) {
    // A gradient that is claimed counts as begun, and the two may be one value.
    const TensorId into = factor != x && factor != gradient.fork ? out.claim(factor) : kNoTensor;
    return out.deliver(node, factor, write_both_gradients(out, node, gradient, into));
  }
  if (saved.joined)
    return out.hand_on(x, {gradient.dy, gradient.gate, gradient.decisions, gradient.fork, saved.op.factor(),
                           saved.tensors[kFactor]});
  out.deliver(node, x,
              out.multiplied(node, out.gated(node, gradient), saved.op.factor(), saved.tensors[kFactor], x));
}

Shape ScaleChannels::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> ScaleChannels::parameters() const {
  return {{"", ParameterKind::kBnWeight, {channels}}};
}

void ScaleChannels::forward(ForwardWriter& out, NodeId node) const {
  write_product(out, node, Factor::kChannel, out.parameter(node, 0), out.settings().backward);
}

void ScaleChannels::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_both_gradients(out, node, gradient, out.gradient(node, 0));
}

}  // namespace twinfuse::core
