// Data gradient [+ add] [+ ReLU's mask], or with a ReLU gradient and BN sums: a backward data convolution,
// pointwise ops and BN_BWD_WEIGHTS.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string data_grad(Pattern& pattern, const Op& op) {
  if (breaks_mask_rule(op)) return kMaskRule;
  const Tensor dx = pattern.port(Port::kDx);
  Tensor plain = op.epilogue == core::Epilogue{} ? dx : pattern.intermediate(dx.dims);
  pattern.add("DGRAD",
              pattern.operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, pattern.convolution())
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, pattern.port(Port::kDy).descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, pattern.port(Port::kW).descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, plain.descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, 1.0F)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, 0.0F));
  if (op.epilogue.accumulate) {
    plain = pattern.pointwise(CUDNN_POINTWISE_ADD, plain, pattern.port(Port::kDx),
                              op.has_mask() ? std::nullopt : std::optional(dx));
  }
  if (op.has_mask()) apply_mask(pattern, plain, dx);
  if (!op.epilogue.bn_sums) return {};

  const auto [u, bn] = recompute_input(pattern, op);
  chain(pattern, op.activation(), plain, u, dx);
  pattern.add(
      "BN_BWD_WEIGHTS",
      pattern.operation(CUDNN_BACKEND_OPERATION_BN_BWD_WEIGHTS_DESCRIPTOR)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_MATH_PREC, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_X_DESC, bn.x.descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_DY_DESC, dx.descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_MEAN_DESC, bn.mean.descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_INVSTD_DESC, bn.invstd.descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_BN_SCALE_DESC, bn.gamma.descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_DBN_SCALE_DESC, pattern.port(Port::kDGamma).descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_DBN_BIAS_DESC, pattern.port(Port::kDBeta).descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_EQ_DY_SCALE_DESC, pattern.port(Port::kCoefDy).descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_EQ_X_SCALE_DESC, pattern.port(Port::kCoefX).descriptor)
          .set(CUDNN_ATTR_OPERATION_BN_BWD_WEIGHTS_EQ_BIAS, pattern.port(Port::kCoefBias).descriptor));
  return {};
}

}  // namespace twinfuse::graph
