#include "ops/options.hpp"

namespace twinfuse::core {

std::optional<CudnnPooling> cudnn_pooling(const Op& op) {
  Geometry g = op.shape;
  const bool forward = op.kind != OpKind::kAvgPoolGrad && op.kind != OpKind::kResampleGrad;
  if (op.kind == OpKind::kAvgPool || op.kind == OpKind::kAvgPoolGrad) {
    g.k = g.c;
    g.r = static_cast<int>(g.h);
    g.s = static_cast<int>(g.w);
    return CudnnPooling{CudnnPooling::Method::kMean, g, forward};
  }
  if (g.pads_unequally() || g.dilation_h != 1 || g.dilation_w != 1) return std::nullopt;
  if (op.kind == OpKind::kMaxPool && op.mode == Mode::kEval)
    return CudnnPooling{CudnnPooling::Method::kMax, g, forward};
  if (op.resampling == Resampling::kMean) return CudnnPooling{CudnnPooling::Method::kMean, g, forward};
  if (op.resampling == Resampling::kMeanInside)
    return CudnnPooling{CudnnPooling::Method::kMeanInside, g, forward};
  return std::nullopt;
}

bool is_known_to_cudnn(const Op& op) {
  using enum OpKind;
  using P = Prologue;
  using E = Epilogue;
  // Neither API has another activation before a convolution, or in a batch norm's gradient.
  if (!op.prologue.activation.is_relu_or_none() || (op.prologue.affine && !op.prologue.activation.present()))
    return false;
  switch (op.kind) {
    case kConvForward:
      return op.epilogue.residual != Residual::kScaled && op.gate() == Gate::kNone &&
             has_only<&P::affine, &P::activation, &Op::half_scale, &E::affine, &E::alpha, &E::factor,
                      &E::residual, &E::residual_alpha, &E::activation, &E::moments>(op);
    case kWeightGrad:
      return has_only<&P::affine, &P::activation, &Op::half_scale>(op);
    case kDataGrad:
      if (op.activation() == gated_relu(Gate::kBits)) return has_only<&E::accumulate, &E::activation>(op);
      return op.activation() == gated_relu(Gate::kRecompute) && op.epilogue.bn_sums
                 ? has_only<&E::activation, &E::bn_sums>(op)
                 : has_only<&E::accumulate>(op);
    case kFinalize:
      return has_only<&Op::half_scale, &P::moments, &Op::mode, &Op::eps, &Op::momentum>(op);
    case kTail:
      return has_only<&Op::half_scale, &E::factor, &E::residual, &E::activation, &Op::slices>(op);
    case kBias:
    case kCopy:
      return has_only<&E::alpha, &E::factor, &E::residual, &E::residual_alpha, &E::activation, &Op::slices>(
          op);
    case kNorm:
      return op.activation().is_relu_or_none() &&
             has_only<&E::residual, &E::activation, &Op::eps, &Op::momentum>(op);
    case kTailGrad:
      return has_only<&Op::mode, &P::activation, &P::fork>(op);
    case kActivationGrad:
      return has_only<&E::activation, &E::factor, &Op::slices>(op);
    case kLayerNorm:
      return has_only<&Op::mode, &Op::eps>(op);
    case kMaxPool:
      return has_only<&Op::mode>(op);
    case kResample:
    case kResampleGrad:
      return has_only<&Op::resampling>(op);
    case kBnApply:
    case kLayerNormGrad:
    case kAvgPool:
    case kAvgPoolGrad:
    case kShuffle:
      return has_only<>(op);
    case kProducts:
    case kStats:
    case kActivationMask:
    case kBnSums:
    case kAdd:
    case kFill:
    case kBiasGrad:
    case kFactorGrad:
    case kPlaneSums:
    case kExcitedSums:
    case kPoolArgmax:
    case kMaxPoolGrad:
    case kSyncFinalize:
    case kSyncCoefficients:
    case kGramMoments:
    case kGramWeights:
    case kGramCorrection:
      break;
  }
  return false;
}

}  // namespace twinfuse::core
