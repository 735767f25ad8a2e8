// Scale, bias [+ residual] [+ ReLU] [+ mask]: fused op 5.
#include "legacy/fused_op.hpp"

namespace twinfuse::legacy {

core::Offer tail(const CudnnPtr& cudnn, const Op& op) {
  if (op.has_mask() && !op.epilogue.activation.passes_zero) {
    return core::refuse(
        "the mask of fused op 5 lets the gradient through at exactly zero, so it is taken from y instead");
  }
  const TensorDescriptor all = activations(*cudnn, op.shape, op.dtype);
  const TensorDescriptor channels = per_channel(*cudnn, op.shape.c, op.scale_dtype());
  FusedOp fused(cudnn, CUDNN_FUSED_SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK, op);
  fused.describe(CUDNN_PARAM_XDESC, all);
  fused.describe(CUDNN_PARAM_YDESC, all);
  fused.describe(CUDNN_PARAM_BN_EQSCALEBIAS_DESC, channels);
  fused.bind(CUDNN_PARAM_XDATA_PLACEHOLDER, CUDNN_PTR_XDATA, Port::kX);
  fused.bind(CUDNN_PARAM_YDATA_PLACEHOLDER, CUDNN_PTR_YDATA, Port::kY);
  fused.bind(CUDNN_PARAM_BN_EQSCALE_PLACEHOLDER, CUDNN_PTR_BN_EQSCALE, Port::kScale);
  fused.bind(CUDNN_PARAM_BN_EQBIAS_PLACEHOLDER, CUDNN_PTR_BN_EQBIAS, Port::kBias);

  if (op.epilogue.residual != core::Residual::kNone) {
    fused.describe(CUDNN_PARAM_ZDESC, all);
    fused.bind(CUDNN_PARAM_ZDATA_PLACEHOLDER, CUDNN_PTR_ZDATA, Port::kZ);
  }
  if (op.epilogue.residual == core::Residual::kScaled) {
    fused.describe(CUDNN_PARAM_BN_Z_EQSCALEBIAS_DESC, channels);
    fused.bind(CUDNN_PARAM_BN_Z_EQSCALE_PLACEHOLDER, CUDNN_PTR_BN_Z_EQSCALE, Port::kZScale);
    fused.bind(CUDNN_PARAM_BN_Z_EQBIAS_PLACEHOLDER, CUDNN_PTR_BN_Z_EQBIAS, Port::kZBias);
  }
  if (op.has_relu()) fused.describe(CUDNN_PARAM_ACTIVATION_DESC, relu(*cudnn));
  if (op.has_mask()) {
    fused.describe(CUDNN_PARAM_ACTIVATION_BITMASK_DESC, bitmask(*cudnn, op.shape));
    fused.bind(CUDNN_PARAM_ACTIVATION_BITMASK_PLACEHOLDER, CUDNN_PTR_ACTIVATION_BITMASK, Port::kMask);
  }
  return {{fused.candidate("SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK")}};
}

}  // namespace twinfuse::legacy
