// Which backend has to run each op on compute capability 9.0. Without this, a mistake in our descriptors
// would only make admission drop cuDNN's plan, and `native` would step in unseen.
#pragma once

#include <algorithm>
#include <string>

#include "compat/select/choice.hpp"
#include "ops/options.hpp"

namespace twinfuse::test {

inline bool cudnn_pools(const core::Op& op) {
  using enum core::OpKind;
  return (op.family() == core::Family::kWindow || op.kind == kAvgPool || op.kind == kAvgPoolGrad) &&
         core::cudnn_pooling(op);
}

inline bool legacy_runs_whole(const core::Op& op) {
  using enum core::OpKind;
  using enum Activation;
  const Activation function = op.activation().function;
  const bool classic = function == kRelu6 || function == kSilu;
  if (cudnn_pools(op) || op.kind == kShuffle) return true;
  if (op.kind == kCopy)
    return op.epilogue == core::Epilogue{} || (!op.has_slices() && (classic || function == kSigmoid) &&
                                               op.epilogue == core::Epilogue{.activation = {function}});
  if (op.has_slices() || op.factor() != core::Factor::kNone) return false;
  if (op.kind == kActivationGrad) return function == kSilu && op.gate() == core::Gate::kInput;
  if (op.has_general_stages()) return false;
  if (op.kind == kFinalize) return op.moments() == core::Moments::kRaw || op.mode == Mode::kEval;
  if (op.kind == kNorm) return !op.has_mask();
  if (op.kind == kTail) return !op.has_mask() && (op.half_scale || op.dtype == DType::kF32);
  if (op.kind != kTailGrad || op.mode != Mode::kTrain) return false;
  return op.prologue.fork ? op.gate() == core::Gate::kLegacyWords && op.shape.c % 8 == 0 : !op.has_mask();
}

inline bool graph_pools_without_nans(const core::Op& op) {
  return op.kind == core::OpKind::kMaxPool && op.dtype == DType::kBF16;
}

inline bool graph_runs_whole(const core::Op& op) {
  using enum core::OpKind;
  const bool even = op.shape.c % 8 == 0, bare = op.gate() == core::Gate::kNone && !op.prologue.fork;
  if (op.kind == kFinalize) return op.moments() == core::Moments::kRaw;
  if (op.has_slices()) return false;
  if (cudnn_pools(op)) return even && !graph_pools_without_nans(op);
  // No engine takes a factor for each image. One that selects between values compiles only in 16 bits.
  const bool selects = op.activation().kinks().count > 0 && !op.activation().is_relu_or_none();
  if (op.factor() == core::Factor::kImage || op.factor() == core::Factor::kImageChannel ||
      (selects && !(even && core::is_16_bit(op.dtype))))
    return false;
  if (op.kind == kActivationGrad)
    return !op.has_mask() && (op.gate() == core::Gate::kNone || op.factor() == core::Factor::kNone);
  if (op.kind == kTail || op.kind == kBias || op.kind == kCopy) return op.gate() == core::Gate::kNone;
  if (op.kind == kNorm)
    return even && op.gate() != core::Gate::kLegacyWords &&
           (op.has_relu() || op.epilogue.residual == core::Residual::kNone);
  if (op.kind == kTailGrad)
    return op.mode != Mode::kTrain ? bare
                                   : even && (bare || (op.prologue.fork && op.gate() == core::Gate::kBits));
  return op.kind == kBnApply || op.is_layer_norm();
}

// On tensor cores, rather than as the direct kernel.
inline bool native_convolves_fast(const core::Op& op) {
  const core::Geometry& g = op.shape;
  if (!core::is_16_bit(op.dtype) || g.groups != 1 || g.k % 8 != 0) return false;
  if (g.c % 8 != 0)
    return g.c <= 4 && op.kind != core::OpKind::kDataGrad && g.stride_h <= 2 && g.dilation_h == 1;
  const bool has_halo = std::max(g.stride_h, g.stride_w) <= 2 && g.h >= g.stride_h && g.w >= g.stride_w;
  if (op.kind == core::OpKind::kDataGrad) return has_halo;
  const bool three_by_three =
      g.r == 3 && g.s == 3 && g.stride_h == g.stride_w && g.dilation_h == 1 && g.dilation_w == 1;
  return op.kind == core::OpKind::kConvForward || g.is_pointwise() || (has_halo && three_by_three);
}

// Empty if `backend` does its share of the op; otherwise what it should do.
inline std::string neglected_duty(const std::string& backend, const compat::Choice& choice) {
  const core::Op& op = choice.op;
  if (op.is_convolution() && op.kind != core::OpKind::kProducts) {
    if (backend == "legacy" && op.shape.pads_unequally()) return {};
    const bool fast = backend != "native" || native_convolves_fast(op);
    const auto convolves = [&](const compat::KernelPtr& kernel) {
      return kernel->op.kind == op.kind && kernel->backend == backend &&
             (!fast || kernel->tier != core::Tier::kLastResort);
    };
    return std::ranges::any_of(choice.kernels(), convolves) ? "" : "run the convolution itself";
  }
  const bool whole = core::is_known_to_cudnn(op) && ((backend == "legacy" && legacy_runs_whole(op)) ||
                                                     (backend == "graph" && graph_runs_whole(op)));
  return !whole || (choice.kernel && choice.kernel->backend == backend) ? "" : "run it as one op";
}

// The plans that are known to give wrong numbers on these shapes: fused op 0 with an odd prologue, and one of
// the graph API's f32 weight gradients with unequal padding. Another plan of the same API still has to run
// the op. And the graph API's max pool in bf16, which drops a NaN.
inline bool is_known_to_be_wrong(const std::string& backend, const core::Op& op) {
  if (backend == "legacy") return op.prologue.affine && op.shape.c % 2 == 1;
  if (backend == "graph" && graph_pools_without_nans(op)) return true;
  return backend == "graph" && op.kind == core::OpKind::kWeightGrad && op.dtype == DType::kF32 &&
         op.shape.pads_unequally();
}

}  // namespace twinfuse::test
