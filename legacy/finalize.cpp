// Statistics to folded scale and bias: fused op 2 for training, op 3 for inference.
#include "legacy/fused_op.hpp"

namespace twinfuse::legacy {

core::Offer finalize(const CudnnPtr& cudnn, const Op& op) {
  const bool training = op.mode == Mode::kTrain;
  if (training && op.moments() != core::Moments::kRaw)
    return core::refuse("cuDNN takes raw sums, not centred ones");
  if (op.mode == Mode::kFrozen)
    return core::refuse("fused op 3 does not give the mean and invstd that backward needs");

  const TensorDescriptor channels = per_channel(*cudnn, op.shape.c, DType::kF32);
  FusedOp fused(
      cudnn,
      training ? CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING : CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE,
      op);
  fused.describe(CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, channels);
  fused.describe(CUDNN_PARAM_BN_EQSCALEBIAS_DESC, per_channel(*cudnn, op.shape.c, op.scale_dtype()));
  fused.bind(CUDNN_PARAM_BN_SCALE_PLACEHOLDER, CUDNN_PTR_BN_SCALE, Port::kGamma);
  fused.bind(CUDNN_PARAM_BN_BIAS_PLACEHOLDER, CUDNN_PTR_BN_BIAS, Port::kBeta);
  fused.bind(CUDNN_PARAM_BN_RUNNING_MEAN_PLACEHOLDER, CUDNN_PTR_BN_RUNNING_MEAN, Port::kRunningMean);
  fused.bind(CUDNN_PARAM_BN_RUNNING_VAR_PLACEHOLDER, CUDNN_PTR_BN_RUNNING_VAR, Port::kRunningVar);
  fused.bind(CUDNN_PARAM_BN_EQSCALE_PLACEHOLDER, CUDNN_PTR_BN_EQSCALE, Port::kScale);
  fused.bind(CUDNN_PARAM_BN_EQBIAS_PLACEHOLDER, CUDNN_PTR_BN_EQBIAS, Port::kBias);
  fused.scalar(CUDNN_SCALAR_DOUBLE_BN_EPSILON, op.eps);
  if (!training) return {{fused.candidate("BN_FINALIZE_STATISTICS_INFERENCE")}};

  fused.describe(CUDNN_PARAM_YSTATS_DESC, channels);
  fused.bind(CUDNN_PARAM_YSUM_PLACEHOLDER, CUDNN_PTR_YSUM, Port::kMoment1);
  fused.bind(CUDNN_PARAM_YSQSUM_PLACEHOLDER, CUDNN_PTR_YSQSUM, Port::kMoment2);
  fused.bind(CUDNN_PARAM_BN_SAVED_MEAN_PLACEHOLDER, CUDNN_PTR_BN_SAVED_MEAN, Port::kMean);
  fused.bind(CUDNN_PARAM_BN_SAVED_INVSTD_PLACEHOLDER, CUDNN_PTR_BN_SAVED_INVSTD, Port::kInvStd);
  fused.scalar(CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT, op.shape.rows());
  fused.scalar(CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR, op.momentum);
  return {{fused.candidate("BN_FINALIZE_STATISTICS_TRAINING")}};
}

}  // namespace twinfuse::legacy
