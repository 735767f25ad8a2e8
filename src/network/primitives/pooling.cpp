#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

Geometry place_pool(Geometry window, const Shape& input, const std::string& path) {
  window.k = input[3];
  return place(window, input, path);
}

const Saved& write_pool(ForwardWriter& out, NodeId node, const Op& op) {
  return out.saved(node) = {op,
                            out.add(node, op, {{kX, out.tensor(out.input(node))}, {kY, out.place(node)}})};
}

void write_pool_gradient(BackwardWriter& out, NodeId node, OpKind kind, TensorId dy) {
  const NodeId x = out.input(node);
  const Saved& saved = out.saved(node);
  const Binding tensors = saved.tensors.with({{kDy, dy}, {kDx, out.claim(x)}});
  out.deliver(node, x, out.add(node, {kind, saved.op.shape, saved.op.dtype}, tensors)[kDx]);
}

}  // namespace

Shape PoolMax::shape(const ShapeQuery& query) const {
  return place_pool(window, query.inputs[0], query.path).output().input_shape();
}

std::vector<ParameterInfo> PoolMax::parameters() const { return {}; }

void PoolMax::forward(ForwardWriter& out, NodeId node) const {
  const Op op{OpKind::kMaxPool, place_pool(window, out.shape(out.input(node)), ""), out.settings().dtype};
  out.saved(node).decider = Decider{op, write_pool(out, node, op).tensors};
}

void PoolMax::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kMaxPoolGrad, gradient.dy);
}

Shape PoolGlobal::shape(const ShapeQuery& query) const {
  return {query.inputs[0][0], 1, 1, query.inputs[0][3]};
}

std::vector<ParameterInfo> PoolGlobal::parameters() const { return {}; }

void PoolGlobal::forward(ForwardWriter& out, NodeId node) const {
  write_pool(out, node, out.on(out.input(node), {.kind = OpKind::kAvgPool}));
}

void PoolGlobal::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kAvgPoolGrad, gradient.dy);
}

}  // namespace twinfuse::core
