// [ReLU gradient] [+ fork] + batch norm gradient: the backward norm engine, and its pieces as pointwise ops.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string tail_grad(Pattern& pattern, const Op& op) {
  const auto port = [&](Port which) { return pattern.port(which).descriptor; };
  if (op.mode != Mode::kTrain) {
    if (op.gate() != core::Gate::kNone || op.prologue.fork)
      return "the norm engines know batch statistics only";
    const Tensor scaled =
        pattern.pointwise(CUDNN_POINTWISE_MUL, pattern.port(Port::kDy), pattern.port(Port::kInvStd));
    pattern.pointwise(CUDNN_POINTWISE_MUL, scaled, pattern.port(Port::kGamma), pattern.port(Port::kDx));
    return {};
  }
  if (op.gate() != core::Gate::kBits && (op.gate() != core::Gate::kNone || op.prologue.fork)) {
    return "the backward norm engine takes a ReLU, and forks, only with a mask in element order";
  }

  Tensor dy = pattern.port(Port::kDy);
  if (op.has_mask()) {  // With a mask, the 16-bit engine exists only with the fork.
    const Tensor fork = op.prologue.fork ? pattern.port(Port::kDz) : pattern.scratch(dy.dims, op.dtype);
    dy = pattern.pointwise(CUDNN_POINTWISE_MUL, dy, pattern.port(Port::kMask), fork);
  }
  pattern.add("NORM_BWD", pattern.operation(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR)
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_BATCH_NORM)
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, port(Port::kX))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, dy.descriptor)
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, port(Port::kMean))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, port(Port::kInvStd))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, port(Port::kGamma))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, port(Port::kDGamma))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, port(Port::kDBeta))
                              .set(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, port(Port::kDx)));
  return {};
}

std::pair<Tensor, BnInputs> recompute_input(Pattern& pattern, const Op& op) {
  BnInputs bn{pattern.port(Port::kX), pattern.port(Port::kMean), pattern.port(Port::kInvStd),
              pattern.port(Port::kGamma)};
  Tensor value = pattern.pointwise(CUDNN_POINTWISE_SUB, bn.x, bn.mean);
  value = pattern.pointwise(CUDNN_POINTWISE_MUL, value, bn.invstd);
  value = pattern.pointwise(CUDNN_POINTWISE_MUL, value, bn.gamma);
  if (op.activation().function == Activation::kRelu) pattern.lower_beta();
  return {pattern.pointwise(CUDNN_POINTWISE_ADD, value, pattern.port(Port::kBeta)), bn};
}

std::string bn_apply(Pattern& pattern, const Op& /*op*/) {
  const Tensor from_x = pattern.scale_and_bias(pattern.port(Port::kX), Port::kCoefX, Port::kCoefBias);
  const Tensor from_dy =
      pattern.pointwise(CUDNN_POINTWISE_MUL, pattern.port(Port::kDy), pattern.port(Port::kCoefDy));
  pattern.pointwise(CUDNN_POINTWISE_ADD, from_dy, from_x, pattern.port(Port::kDx));
  return {};
}

}  // namespace twinfuse::graph
