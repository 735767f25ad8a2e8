// An op is a plain value: a prologue, a core and an epilogue. ports.hpp says what it reads and writes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ops/resample.hpp"
#include "ops/stages.hpp"

namespace twinfuse::core {

// The cores. Below, M = n * h * w, xhat = (x - mean) * invstd, and g is dy after the prologue.
enum class OpKind {
  kConvForward,  // y = conv(x, w)
  kWeightGrad,   // dw from dy and x
  kProducts,  // products = dy^T x as wide as statistics, and sums = sum(dy). With `gram`, x stands in for dy.
  kDataGrad,  // dx = conv_transpose(dy, w)
  kStats,     // Nothing but the epilogue's moments, of x.
  kFinalize,  // moments or running values to mean, invstd, scale = gamma * invstd, bias = beta - mean * scale
  kTail,      // y = x * scale + bias
  kBias,      // y = x + beta
  kCopy,      // y = x
  kNorm,      // kStats, kFinalize and kTail in one, for training; a residual is plain
  kAdd,       // y += x
  kFill,      // y = alpha
  kActivationMask,  // The mask of the activation's input, which is at the port y. A ReLU's output will do.
  kActivationGrad,  // dx = dy; with `accumulate` or `bn_sums`, all that kDataGrad does after its convolution
  kTailGrad,        // training: dgamma, dbeta, dx = gamma * invstd * (g - (dbeta + xhat * dgamma) / M)
                    // frozen: dx = gamma * invstd * g
  kBnSums,          // dbeta = sum(g), dgamma = sum(g * xhat); training adds kBnApply's coefficients
  kBnApply,         // dx = coef_dy * g + coef_x * x + coef_bias; its only gate is kRecompute
  kBiasGrad,        // dbeta = sum(dy)
  kFactorGrad,      // dfactor = sum(dy * x) over all that shares a value of the prologue's factor
  // The sums of a training norm that a squeeze-excite follows, in one pass. With u = xhat * gamma + beta, and
  // f the epilogue's activation, each image gets dfactor = sum(dy * f(u)) and four products:
  kPlaneSums,    // the sums of dy f'(u), of dy f'(u) (x - mean), of f'(u), and of f'(u) (x - mean)
  kExcitedSums,  // From those: what kBnSums gives for Prologue::excited, with no rounding of g.
  kMaxPool,     // y, and argmax = row * s + column in the window: the first maximum, or the last NaN. After a
                // prologue, any that is the maximum within rounding.
  kPoolArgmax,  // That argmax alone.
  kMaxPoolGrad,  // dx from dy and argmax
  kAvgPool,      // y[n, c] = mean over h and w
  kAvgPoolGrad,
  kResample,  // See resample.hpp.
  kResampleGrad,
  kShuffle,  // y = x, with its channels seen as [groups, c / groups] and transposed
  // The exchanges of a synchronized batch norm, where M is that of all ranks. No backend is asked for them.
  kSyncFinalize,      // kFinalize of all ranks' moments
  kSyncCoefficients,  // kBnApply's coefficients, from all ranks' dgamma and dbeta
  // A batch norm after a 1x1 convolution w, without that convolution's output. mu = sums / M is the mean of
  // its input, s = gamma * invstd, and b = -s * invstd * dgamma / M.
  kGramMoments,     // w_cov = w (products / M - mu mu^T); the centred moments of the output; shift = w pivot
  kGramWeights,     // G = products - dbeta mu^T; dgamma = invstd * rowsum(G * w); dw = s G + M b w_cov;
                    // scaled_w = s w
  kGramCorrection,  // Q = w^T diag(b) w = diag(scale) correction, where scale = sum(|b w|) / sqrt(k) keeps it
                    // in f16's range; bias = -Q mu - scaled_w^T dbeta / M
  kLayerNorm,  // y = xhat * gamma + beta over each row's channels; training adds each row's mean and invstd
  kLayerNormGrad,  // dx, dgamma and dbeta of that
};

enum class Family {
  kConvolution,
  kPointwise,     // Each element of the result comes from one element of each operand.
  kNormGradient,  // Its activation and its factor are in the prologue.
  kWindow,
  kGram,
  kLayerNorm,
  kExchange,
  kOther,
};

TWINFUSE_PORTABLE constexpr Family family_of(OpKind kind) {
  switch (kind) {
    case OpKind::kConvForward:
    case OpKind::kWeightGrad:
    case OpKind::kProducts:
    case OpKind::kDataGrad:
      return Family::kConvolution;
    case OpKind::kTail:
    case OpKind::kBias:
    case OpKind::kCopy:
    case OpKind::kAdd:
    case OpKind::kFill:
    case OpKind::kActivationGrad:
    case OpKind::kShuffle:
      return Family::kPointwise;
    case OpKind::kTailGrad:
    case OpKind::kBnSums:
    case OpKind::kBnApply:
      return Family::kNormGradient;
    case OpKind::kMaxPool:
    case OpKind::kPoolArgmax:
    case OpKind::kMaxPoolGrad:
    case OpKind::kResample:
    case OpKind::kResampleGrad:
      return Family::kWindow;
    case OpKind::kGramMoments:
    case OpKind::kGramWeights:
    case OpKind::kGramCorrection:
      return Family::kGram;
    case OpKind::kLayerNorm:
    case OpKind::kLayerNormGrad:
      return Family::kLayerNorm;
    case OpKind::kSyncFinalize:
    case OpKind::kSyncCoefficients:
      return Family::kExchange;
    case OpKind::kStats:
    case OpKind::kFinalize:
    case OpKind::kNorm:
    case OpKind::kActivationMask:
    case OpKind::kBiasGrad:
    case OpKind::kFactorGrad:
    case OpKind::kPlaneSums:
    case OpKind::kExcitedSums:
    case OpKind::kAvgPool:
    case OpKind::kAvgPoolGrad:
      break;
  }
  return Family::kOther;
}

// What the two ops of a pair have in common. Neither writes anything else that the other touches.
enum class Link {
  kNone,    // There is no pair.
  kResult,  // The first one's y is the second one's x; or its dx is the second one's dy.
  kDy,
  kDyAndX,
};

// A second op of the same type, which makes a pair with the first. See group.hpp.
struct Companion {
  Link link = Link::kNone;
  OpKind kind = OpKind::kConvForward;
  Geometry shape = {};
  bool gram = false;
  Prologue prologue = {};
  Epilogue epilogue = {};

  bool operator==(const Companion&) const = default;
};

// Whether an op is attached in front, and what becomes of its result. A transient one has no other reader, so
// it need not reach memory.
enum class Made { kNo, kStored, kTransient };

// The ops of a batch norm that make a group with an op, or with a pair. Their shapes follow from that.
struct Attached {
  Made bn_apply = Made::kNo;  // It makes dy.
  bool unpools = false;       // That kBnApply starts from the gradient of a stem_pool, which follows a ReLU.
  bool excited = false;       // Or it has Prologue::excited, without a gate.
  Made tail = Made::kNo;      // A pivoted one makes the Gram form's input.
  bool finalize = false;  // It takes the last op's centred moments, and has the first one's eps and momentum.

  bool operator==(const Attached&) const = default;
};

// Fields that a kind does not use keep their defaults.
struct Op {
  // The core, and the types of its operands.
  OpKind kind = OpKind::kConvForward;
  Geometry shape = {};
  DType dtype = DType::kF32;  // Of activations, conv weights and their gradients.
  bool tf32 = false;          // An f32 convolution may round its inputs to TF32.
  bool half_scale = false;    // The scale and bias ports are f16, as cuDNN's f16 fusions need. Training only.
  Mode mode = Mode::kTrain;   // A kMaxPool in eval mode writes no argmax.
  double eps = 0;
  double momentum = 0;
  bool gram = false;
  Resampling resampling = Resampling::kSum;

  Prologue prologue = {};
  Epilogue epilogue = {};
  Slices slices = {};
  Companion companion = {};
  Attached attached = {};

  TWINFUSE_PORTABLE Family family() const { return family_of(kind); }
  TWINFUSE_PORTABLE bool is_convolution() const { return family() == Family::kConvolution; }
  TWINFUSE_PORTABLE bool is_layer_norm() const { return family() == Family::kLayerNorm; }
  TWINFUSE_PORTABLE bool is_gram() const { return family() == Family::kGram; }
  bool is_exchange() const { return family() == Family::kExchange; }

  // The activation that may have a gate, the factor, and the moments, whichever stage has them.
  TWINFUSE_PORTABLE ActivationStage activation() const {
    if (family() == Family::kNormGradient) return prologue.activation;
    return epilogue.activation;
  }
  void set_activation(const ActivationStage& stage) {
    (family() == Family::kNormGradient ? prologue.activation : epilogue.activation) = stage;
  }
  TWINFUSE_PORTABLE Factor factor() const {
    const Factor before = prologue.factor, after = epilogue.factor;
    return before != Factor::kNone ? before : after;
  }
  TWINFUSE_PORTABLE Moments moments() const {
    const Moments before = prologue.moments, after = epilogue.moments;
    return before != Moments::kNone ? before : after;
  }

  TWINFUSE_PORTABLE Gate gate() const {
    const Gate before = prologue.activation.gate, after = epilogue.activation.gate;
    return before != Gate::kNone ? before : after;
  }
  TWINFUSE_PORTABLE bool has_mask() const { return is_mask(gate()); }
  TWINFUSE_PORTABLE bool has_relu() const { return epilogue.activation.function == Activation::kRelu; }
  // Kernels have quicker forms for the ops that have neither a factor nor any activation but a ReLU.
  TWINFUSE_PORTABLE bool has_general_stages() const {
    return factor() != Factor::kNone || prologue.excited || epilogue.activates_first ||
           !prologue.activation.is_relu_or_none() || !epilogue.activation.is_relu_or_none();
  }
  bool is_pair() const { return companion.link != Link::kNone; }
  bool is_group() const { return is_pair() || attached != Attached{}; }
  bool has_slices() const { return slices != Slices{}; }

  // Of every per-channel port but scale and bias.
  TWINFUSE_PORTABLE DType stat_dtype() const { return dtype == DType::kF64 ? DType::kF64 : DType::kF32; }
  TWINFUSE_PORTABLE DType scale_dtype() const { return half_scale ? DType::kF16 : stat_dtype(); }

  bool convolves_and_sums() const {
    return is_convolution() && (epilogue.moments != Moments::kNone || epilogue.bn_sums);
  }

  // One pass with little arithmetic in it, so bound by memory whoever runs it.
  bool is_memory_bound() const {
    return family() == Family::kPointwise || family() == Family::kWindow || kind == OpKind::kAvgPool ||
           kind == OpKind::kAvgPoolGrad || kind == OpKind::kBnApply ||
           (kind == OpKind::kTailGrad && mode != Mode::kTrain);
  }

  // With Epilogue::spread: the window that would pick z's pixels out of dx.
  TWINFUSE_PORTABLE Geometry spreading() const {
    return {shape.n, shape.h, shape.w, shape.c, shape.c, 1, 1, epilogue.spread, epilogue.spread};
  }

  // The core alone.
  Op bare() const { return {kind, shape, dtype, tf32}; }

  bool operator==(const Op&) const = default;
};

// kPlaneSums' products are [n, kPlaneSumCount, 1, c].
inline constexpr int kPlaneSumCount = 4;

// Of the factor for channel c of a row. An image has `pixels` rows.
TWINFUSE_PORTABLE std::uint32_t factor_index(Factor factor, std::uint32_t row, std::uint32_t c,
                                             std::uint32_t pixels, std::uint32_t channels) {
  if (factor == Factor::kChannel) return c;
  if (factor == Factor::kElement) return row * channels + c;
  return factor == Factor::kImage ? row / pixels : row / pixels * channels + c;
}

// What a pivoted tail takes off a channel: its result where x is the mean. The type holds it exactly.
TWINFUSE_PORTABLE double pivot_of(DType dtype, double beta) { return round_to(dtype, relu(beta)); }

// Whether a finalizing op's batch is the same value in every row. Its scale is then zero and its bias is
// beta, which is exact where x * scale and mean * scale would only nearly cancel.
TWINFUSE_PORTABLE bool is_constant(Moments moments, double variance) {
  return moments == Moments::kCentred && variance == 0;
}

std::string_view name(OpKind kind);

// One line that tells the op from every other; reports print it and caches use it as a key.
std::string describe(const Op& op);

}  // namespace twinfuse::core
