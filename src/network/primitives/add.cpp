#include "base/text.hpp"
#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

// Only an op without a scale has a factor for its residual.
bool takes_residual(const OpenOp* open, double alpha) {
  if (open == nullptr || open->op.epilogue.residual != Residual::kNone) return false;
  if (open->op.activation().present()) return open->can_activate_first() && alpha == 1;
  return open->op.kind == OpKind::kBias || open->op.kind == OpKind::kCopy ||
         open->op.epilogue.affine == Affine::kBias || (open->norm != kNoNode && alpha == 1);
}

// Whether `main` can apply the other operand's scale and bias, so that its result is never written.
bool takes_scaled(const OpenOp& main, const OpenOp* other) {
  if (main.norm == kNoNode || main.op.kind == OpKind::kNorm || main.op.epilogue.activates_first ||
      other == nullptr)
    return false;
  const Op& tail = other->op;
  return tail.kind == OpKind::kTail && tail.epilogue == Epilogue{} && tail.half_scale == main.op.half_scale;
}

}  // namespace

Shape Add::shape(const ShapeQuery& query) const {
  require(query.inputs[0] == query.inputs[1] || query.in_layer_class, subject(query.path), " adds ",
          shape_text(query.inputs[0]), " and ", shape_text(query.inputs[1]),
          ", which are not the same shape.");
  require(query.inputs[0] == query.inputs[1], subject(query.path), " has convolutions that give ",
          shape_text(query.inputs[0]), ", but a shortcut that gives ", shape_text(query.inputs[1]),
          ". The padding of each axis must add up to dilation * (kernel - 1).");
  return query.inputs[0];
}

std::vector<ParameterInfo> Add::parameters() const { return {}; }

void Add::forward(ForwardWriter& out, NodeId node) const {
  const auto [first, second] = out.topology().operands(node);
  OpenOp sum = takes_residual(out.open(first), alpha) ? out.take(first) : out.copy(node, first);
  sum.op.epilogue.activates_first = sum.op.activation().present();
  out.saved(node).joined = sum.norm != kNoNode && !sum.op.epilogue.activates_first;
  if (takes_scaled(sum, out.open(second))) {
    const Binding tail = out.take(second).tensors;
    sum.op.epilogue.residual = Residual::kScaled;
    sum.tensors = sum.tensors.with({{kZ, tail[kX]}, {kZScale, tail[kScale]}, {kZBias, tail[kBias]}});
  } else {
    sum.op.epilogue.residual = Residual::kPlain;
    sum.op.epilogue.residual_alpha = alpha;
    sum.tensors[kZ] = out.tensor(second);
  }
  out.define(node, sum);
}

void Add::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const auto [first, second] = out.topology().operands(node);
  if (out.saved(node).joined && out.wants(first))
    return out.hand_on(first, {gradient.dy, gradient.gate, gradient.decisions, second});
  // Both operands may share the second's tensor, if nothing is going to add to that.
  const bool shared = alpha == 1 && out.topology().uses(second) == 1;
  const TensorId gated = out.gated(node, gradient, shared ? second : kNoNode);
  if (out.wants(second)) out.deliver(node, second, out.scaled(node, gated, alpha, second));
  out.deliver(node, first, gated);
}

}  // namespace twinfuse::core
