// Batch norm [+ residual] [+ ReLU] [+ mask]: the forward norm engine.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string norm(Pattern& pattern, const Op& op) {
  if (op.gate() == core::Gate::kLegacyWords) return "the norm engines pack a mask in element order only";

  const auto port = [&](Port which) { return pattern.port(which).descriptor; };
  const bool residual = op.epilogue.residual != core::Residual::kNone;
  const Tensor y = pattern.port(Port::kY);
  Tensor value = residual || op.has_relu() ? pattern.intermediate(y.dims) : y;
  pattern.add("NORM_FWD",
              pattern.operation(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_BATCH_NORM)
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_NORM_FWD_TRAINING)
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, port(Port::kX))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, port(Port::kGamma))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, port(Port::kBeta))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, port(Port::kMean))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, port(Port::kInvStd))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC, port(Port::kRunningMean))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC, port(Port::kRunningVar))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC, port(Port::kRunningMean))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC, port(Port::kRunningVar))
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC,
                       pattern.constant(static_cast<float>(op.eps)).descriptor)
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC,
                       pattern.constant(static_cast<float>(op.momentum)).descriptor)
                  .set(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, value.descriptor));

  if (residual) {
    value = pattern.pointwise(CUDNN_POINTWISE_ADD, value, pattern.port(Port::kZ),
                              op.has_relu() ? std::nullopt : std::optional(y));
  }
  if (op.has_relu()) pattern.pointwise(CUDNN_POINTWISE_RELU_FWD, value, {}, y);
  if (op.has_mask()) write_mask(pattern, y);
  return {};
}

}  // namespace twinfuse::graph
