// [scale, bias, ReLU] + weight gradient: fused op 1.
#include "legacy/classic.hpp"
#include "legacy/fused_op.hpp"

namespace twinfuse::legacy {

core::Offer weight_grad(const CudnnPtr& cudnn, const Op& op, bool deterministic) {
  core::Offer offer;
  if (deterministic) {
    offer.refusal = "fused op 1 does not say whether it is deterministic";
  } else {
    const Convolution convolution(*cudnn, op);
    FusedOp fused(cudnn, CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD, op);
    if (op.prologue.affine) fused.prologue();

    fused.describe(CUDNN_PARAM_CONV_DESC, convolution.conv);
    fused.describe(CUDNN_PARAM_XDESC, convolution.x);
    fused.describe(CUDNN_PARAM_DYDESC, convolution.y);
    fused.describe(CUDNN_PARAM_DWDESC, convolution.w);
    fused.bind(CUDNN_PARAM_XDATA_PLACEHOLDER, CUDNN_PTR_XDATA, Port::kX);
    fused.bind(CUDNN_PARAM_DYDATA_PLACEHOLDER, CUDNN_PTR_DYDATA, Port::kDy);
    fused.bind(CUDNN_PARAM_DWDATA_PLACEHOLDER, CUDNN_PTR_DWDATA, Port::kDw);
    offer.candidates.push_back(fused.candidate("SCALE_BIAS_ACTIVATION_WGRAD"));
  }
  if (!op.prologue.affine) add_classic(cudnn, op, deterministic, offer);
  return offer;
}

}  // namespace twinfuse::legacy
