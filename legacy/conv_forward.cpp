// [scale, bias, ReLU] + convolution [+ statistics]: fused op 0.
#include "legacy/classic.hpp"
#include "legacy/fused_op.hpp"

namespace twinfuse::legacy {

core::Offer conv_forward(const CudnnPtr& cudnn, const Op& op, bool deterministic) {
  if (op.moments() == core::Moments::kCentred) return core::refuse("cuDNN gives raw sums, not centred ones");

  const Convolution convolution(*cudnn, op);
  FusedOp fused(cudnn, CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS, op);
  if (op.prologue.affine) fused.prologue();

  fused.describe(CUDNN_PARAM_CONV_DESC, convolution.conv);
  fused.describe(CUDNN_PARAM_XDESC, convolution.x);
  fused.describe(CUDNN_PARAM_WDESC, convolution.w);
  fused.describe(CUDNN_PARAM_YDESC, convolution.y);
  fused.bind(CUDNN_PARAM_XDATA_PLACEHOLDER, CUDNN_PTR_XDATA, Port::kX);
  fused.bind(CUDNN_PARAM_WDATA_PLACEHOLDER, CUDNN_PTR_WDATA, Port::kW);
  fused.bind(CUDNN_PARAM_YDATA_PLACEHOLDER, CUDNN_PTR_YDATA, Port::kY);

  // An H100 refuses this part. compat then asks again without it, and takes the statistics in a second pass.
  if (op.moments() == core::Moments::kRaw) {
    fused.describe(CUDNN_PARAM_YSTATS_DESC, per_channel(*cudnn, op.shape.k, DType::kF32));
    fused.bind(CUDNN_PARAM_YSUM_PLACEHOLDER, CUDNN_PTR_YSUM, Port::kMoment1);
    fused.bind(CUDNN_PARAM_YSQSUM_PLACEHOLDER, CUDNN_PTR_YSQSUM, Port::kMoment2);
  }

  core::Offer offer{{fused.candidate("SCALE_BIAS_ACTIVATION_CONV_BNSTATS")}};
  offer.candidates.front().exact = op.moments() == core::Moments::kNone;
  if (!op.prologue.affine && op.moments() == core::Moments::kNone)
    add_classic(cudnn, op, deterministic, offer);
  return offer;
}

}  // namespace twinfuse::legacy
