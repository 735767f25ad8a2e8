#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

using enum Port;

Shape AddBias::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> AddBias::parameters() const {
  return {{"bias", ParameterKind::kBias, {channels}}};
}

void AddBias::forward(ForwardWriter& out, NodeId node) const {
  const Binding tensors{{kX, out.tensor(out.input(node))}, {kBeta, out.parameter(node, 0)}};
  out.define(node, {node, out.on(node, {.kind = OpKind::kBias}), tensors});
}

void AddBias::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const TensorId gated = out.gated(node, gradient, out.input(node));
  out.deliver(node, out.input(node), gated);
  out.add(node, out.on(node, {.kind = OpKind::kBiasGrad}), {{kDy, gated}, {kDBeta, out.gradient(node, 0)}});
}

}  // namespace twinfuse::core
