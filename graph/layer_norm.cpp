// Layer norm and its gradient: the norm engines. The legacy API has none.
#include "graph/ops.hpp"

namespace twinfuse::graph {
namespace {

// cuDNN normalizes over every axis on which the scale is not 1, so pixels become rows of their own.
struct Tensors {
  Pattern& pattern;
  const core::Geometry& shape;

  Descriptor all(Port port) const { return pattern.port(port, {shape.rows(), shape.c, 1, 1}).descriptor; }
  Descriptor per_row(Port port) const { return pattern.port(port, {shape.rows(), 1, 1, 1}).descriptor; }
  Descriptor per_channel(Port port) const { return pattern.port(port).descriptor; }
};

}  // namespace

std::string layer_norm(Pattern& pattern, const Op& op) {
  const Tensors t{pattern, op.shape};
  const bool training = op.mode == Mode::kTrain;
  Descriptor node = pattern.operation(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR);
  node.set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_LAYER_NORM)
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, training ? CUDNN_NORM_FWD_TRAINING : CUDNN_NORM_FWD_INFERENCE)
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, t.all(Port::kX))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, t.per_channel(Port::kGamma))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, t.per_channel(Port::kBeta))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC,
           pattern.constant(static_cast<float>(op.eps)).descriptor)
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, t.all(Port::kY));
  if (training) {  // Documented as optional, but training is BAD_PARAM without them.
    node.set(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, t.per_row(Port::kMean))
        .set(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, t.per_row(Port::kInvStd));
  }
  pattern.add("LAYER_NORM_FWD", node);
  return {};
}

std::string layer_norm_grad(Pattern& pattern, const Op& op) {
  if (op.shape.c == 1)
    return "over one channel dx is zero, and cuDNN leaves its rounding there, times 1 / sqrt(eps)";
  const Tensors t{pattern, op.shape};
  pattern.add("LAYER_NORM_BWD",
              pattern.operation(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_LAYER_NORM)
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, t.all(Port::kX))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, t.all(Port::kDy))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, t.per_row(Port::kMean))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, t.per_row(Port::kInvStd))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, t.per_channel(Port::kGamma))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, t.per_channel(Port::kDGamma))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, t.per_channel(Port::kDBeta))
                  .set(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, t.all(Port::kDx)));
  return {};
}

}  // namespace twinfuse::graph
