// [ReLU gradient] [+ fork] + batch norm gradient: fused op 6.
#include "legacy/fused_op.hpp"

namespace twinfuse::legacy {

core::Offer tail_grad(const CudnnPtr& cudnn, const Op& op) {
  if (op.mode != Mode::kTrain) return core::refuse("fused op 6 knows batch statistics only");
  if (op.gate() == core::Gate::kBits) return core::refuse("fused op 6 reads a mask in its own packing only");
  if (op.prologue.fork != (op.gate() == core::Gate::kLegacyWords)) {
    return core::refuse("fused op 6 reads a mask if it forks, and otherwise recomputes the ReLU from x");
  }
  const TensorDescriptor all = activations(*cudnn, op.shape, op.dtype);
  FusedOp fused(cudnn, CUDNN_FUSED_DACTIVATION_FORK_DBATCHNORM, op);
  fused.describe(CUDNN_PARAM_XDESC, all);
  fused.describe(CUDNN_PARAM_DYDESC, all);
  fused.describe(CUDNN_PARAM_DXDESC, all);
  fused.describe(CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, per_channel(*cudnn, op.shape.c, DType::kF32));
  fused.bind(CUDNN_PARAM_XDATA_PLACEHOLDER, CUDNN_PTR_XDATA, Port::kX);
  fused.bind(CUDNN_PARAM_DYDATA_PLACEHOLDER, CUDNN_PTR_DYDATA, Port::kDy);
  fused.bind(CUDNN_PARAM_DXDATA_PLACEHOLDER, CUDNN_PTR_DXDATA, Port::kDx);
  fused.bind(CUDNN_PARAM_BN_SCALE_PLACEHOLDER, CUDNN_PTR_BN_SCALE, Port::kGamma);
  fused.bind(CUDNN_PARAM_BN_BIAS_PLACEHOLDER, CUDNN_PTR_BN_BIAS, Port::kBeta);
  fused.bind(CUDNN_PARAM_BN_SAVED_MEAN_PLACEHOLDER, CUDNN_PTR_BN_SAVED_MEAN, Port::kMean);
  fused.bind(CUDNN_PARAM_BN_SAVED_INVSTD_PLACEHOLDER, CUDNN_PTR_BN_SAVED_INVSTD, Port::kInvStd);
  fused.bind(CUDNN_PARAM_BN_DSCALE_PLACEHOLDER, CUDNN_PTR_BN_DSCALE, Port::kDGamma);
  fused.bind(CUDNN_PARAM_BN_DBIAS_PLACEHOLDER, CUDNN_PTR_BN_DBIAS, Port::kDBeta);
  fused.scalar(CUDNN_SCALAR_DOUBLE_BN_EPSILON, 1e-5);  // Required, though invstd already holds eps.

  if (op.gate() != core::Gate::kNone) fused.describe(CUDNN_PARAM_ACTIVATION_DESC, relu(*cudnn));
  if (op.gate() == core::Gate::kRecompute) fused.lower_beta();
  if (op.prologue.fork) {
    fused.describe(CUDNN_PARAM_ACTIVATION_BITMASK_DESC, bitmask(*cudnn, op.shape));
    fused.describe(CUDNN_PARAM_DZDESC, all);
    fused.bind(CUDNN_PARAM_ACTIVATION_BITMASK_PLACEHOLDER, CUDNN_PTR_ACTIVATION_BITMASK, Port::kMask);
    fused.bind(CUDNN_PARAM_DZDATA_PLACEHOLDER, CUDNN_PTR_DZDATA, Port::kDz);
  }
  return {{fused.candidate("DACTIVATION_FORK_DBATCHNORM")}};
}

}  // namespace twinfuse::legacy
