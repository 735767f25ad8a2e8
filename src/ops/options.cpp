#include "ops/options.hpp"

namespace twinfuse::core {

bool is_known_to_cudnn(const Op& op) {
  using enum OpKind;
  switch (op.kind) {
    case kConvForward:
      return op.residual != Residual::kScaled &&
             has_only<&Op::prologue, &Op::half_scale, &Op::moments, &Op::epilogue, &Op::residual, &Op::relu,
                      &Op::alpha1, &Op::alpha2>(op);
    case kWeightGrad:
      return has_only<&Op::prologue, &Op::half_scale>(op);
    case kDataGrad:
      return op.gate == Gate::kRecompute && op.bn_sums ? has_only<&Op::gate, &Op::bn_sums>(op)
                                                       : has_only<&Op::add>(op);
    case kFinalize:
      return has_only<&Op::half_scale, &Op::moments, &Op::mode, &Op::eps, &Op::momentum>(op);
    case kTail:
      return has_only<&Op::half_scale, &Op::residual, &Op::relu, &Op::gate, &Op::passes_zero>(op);
    case kNorm:
      return has_only<&Op::residual, &Op::relu, &Op::gate, &Op::eps, &Op::momentum>(op);
    case kTailGrad:
      return has_only<&Op::mode, &Op::gate, &Op::fork>(op);
    case kReluGrad:
      return has_only<&Op::gate>(op) || has_only<&Op::alpha1>(op);
    case kBias:
      return has_only<&Op::residual, &Op::relu, &Op::alpha1, &Op::alpha2>(op);
    case kLayerNorm:
      return has_only<&Op::mode, &Op::eps>(op);
    case kBnApply:
    case kLayerNormGrad:
      return has_only<>(op);
    case kProducts:
    case kStats:
    case kReluMask:
    case kBnSums:
    case kAdd:
    case kBiasGrad:
    case kMaxPool:
    case kMaxPoolGrad:
    case kAvgPool:
    case kAvgPoolGrad:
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
