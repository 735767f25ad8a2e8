#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

using enum Port;

Shape LayerNormalize::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> LayerNormalize::parameters() const {
  return {{"weight", ParameterKind::kBnWeight, {channels}}, {"bias", ParameterKind::kBnBias, {channels}}};
}

void LayerNormalize::forward(ForwardWriter& out, NodeId node) const {
  const Mode mode = out.settings().backward ? Mode::kTrain : Mode::kEval;
  out.saved(node).tensors =
      out.add(node, out.on(node, {.kind = OpKind::kLayerNorm, .mode = mode, .eps = options.eps}),
              {{kX, out.tensor(out.input(node))},
               {kY, out.place(node)},
               {kGamma, out.parameter(node, 0)},
               {kBeta, out.parameter(node, 1)}});
}

void LayerNormalize::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const Binding tensors = out.saved(node).tensors.with({{kDy, gradient.dy},
                                                        {kDx, out.claim(x)},
                                                        {kDGamma, out.gradient(node, 0)},
                                                        {kDBeta, out.gradient(node, 1)}});
  out.deliver(node, x, out.add(node, out.on(node, {.kind = OpKind::kLayerNormGrad}), tensors)[kDx]);
}

}  // namespace twinfuse::core
