// What an op does before its core, and after it.
#pragma once

#include "ops/activation.hpp"

namespace twinfuse::core {

// How a backward op learns an activation's derivative. A ReLU blocks the gradient at exactly zero in every
// form, unless ActivationStage::passes_zero is set.
enum class Gate {
  kNone,
  kRecompute,    // From xhat * gamma + beta; no tensor.
  kBits,         // A mask with one bit an element, lowest first, set where the input is Kinks::inside.
  kLegacyWords,  // A ReLU's mask in cudnnFusedOps' packing; see mask.hpp.
  kInput,        // From the port u, which holds the activation's input. Never for a ReLU.
};

TWINFUSE_PORTABLE bool is_mask(Gate gate) { return gate == Gate::kBits || gate == Gate::kLegacyWords; }

// A forward op applies the function, and writes what the gate is going to read. A backward op multiplies the
// gradient by the derivative.
struct ActivationStage {
  Activation function = Activation::kNone;
  Gate gate = Gate::kNone;
  double leak = 0;           // A leaky ReLU's slope below zero.
  bool passes_zero = false;  // cudnnFusedOps' rule for kLegacyWords: only a negative input blocks.

  TWINFUSE_PORTABLE bool present() const { return function != Activation::kNone; }
  TWINFUSE_PORTABLE bool is_relu_or_none() const { return !present() || function == Activation::kRelu; }
  TWINFUSE_PORTABLE bool has_mask() const { return is_mask(gate); }
  // Only a ReLU's mask says all that backward needs.
  TWINFUSE_PORTABLE bool has_input() const {
    return gate == Gate::kInput || (has_mask() && !is_relu_or_none());
  }
  TWINFUSE_PORTABLE Kinks kinks() const { return kinks_of(function, leak); }

  TWINFUSE_PORTABLE ActivationStage with(Gate other) const { return {function, other, leak}; }

  bool operator==(const ActivationStage&) const = default;
};

inline constexpr ActivationStage kRelu{Activation::kRelu};
constexpr ActivationStage relu_if(bool wanted) { return wanted ? kRelu : ActivationStage{}; }
// No stage at all for Gate::kNone.
constexpr ActivationStage gated_relu(Gate gate) { return {relu_if(gate != Gate::kNone).function, gate}; }

// A product with the port `factor`, which has one value for each of these.
enum class Factor {
  kNone,
  kChannel,  // A parameter, as wide as statistics. The others have the activations' type.
  kImage,
  kImageChannel,
  kElement,
};

// What the ports moment1 and moment2 hold for each channel, of the tensor as it is stored. The count is part
// of the op's shape.
enum class Moments {
  kNone,
  kCentred,  // mean, and sum of (x - mean)^2
  kRaw,      // sum of x, and sum of x^2: cuDNN's form, for 16-bit activations only
};

enum class Residual { kNone, kPlain, kScaled };

// The core of kBias or of kTail, after a convolution. The scale is then f32.
enum class Affine { kNone, kBias, kScaleBias };

// The stages run in the order of their fields, and each rounds its result to the activations' type.
struct Prologue {
  bool affine = false;  // x * scale + bias, which rounds together with the activation.
  bool unpool = false;  // dy is that of a max pool, whose shape the op has. Never with `fork`.
  // Behind a squeeze-excite: dy * factor + z / (h * w), where both of those are [n, 1, 1, c]. In kTailGrad
  // each step rounds. In kBnApply none does, nor does the gate, so that g is what kExcitedSums summed.
  bool excited = false;
  ActivationStage activation = {};
  bool fork = false;              // The gradient so far is also written, as dz.
  Factor factor = Factor::kNone;  // In kProducts and kDataGrad it is for each image, and need not round.
  // These two are a finalizing op's: the form of the moments, and whether the running mean takes in `shift`.
  Moments moments = Moments::kNone;
  bool shifted = false;

  bool operator==(const Prologue&) const = default;
};

// A norm's scale and bias, and then its activation. Nothing if there is no activation.
constexpr Prologue norm_prologue(const ActivationStage& activation) {
  return {.affine = activation.function != Activation::kNone, .activation = activation};
}

// Forward, the stages run in the order of their fields. Backward, the factor follows the activation.
struct Epilogue {
  bool corrected = false;  // kDataGrad adds scale * (z correction^T) + bias, where z is shaped like dx.
  Affine affine = Affine::kNone;
  double alpha = 1;  // Multiplies x, or a convolution's result, before any bias. Never beside a scale.
  Factor factor = Factor::kNone;
  Residual residual = Residual::kNone;  // z * residual_alpha, or z * z_scale + z_bias
  double residual_alpha = 1;
  bool accumulate = false;  // Adds what dx holds.
  int spread = 0;           // In place of that, kDataGrad adds z, whose pixels lie this many of dx's apart.
  ActivationStage activation = {};
  bool activates_first = false;  // kTail applies it before the factor and the residual. It has no gate then.
  bool pivoted = false;          // kTail writes each channel's pivot, and takes it off y.
  bool relative = false;         // kAvgPool gives the first image's means less each image's own.
  // Sums of the result as it is stored. A convolution's moments exclude all of the above but a plain
  // residual.
  Moments moments = Moments::kNone;
  bool bn_sums = false;  // Those of kBnSums. They come with a gate, and without a factor.

  // Going forward.
  TWINFUSE_PORTABLE bool changes_values() const {
    return affine != Affine::kNone || alpha != 1 || factor != Factor::kNone || residual != Residual::kNone ||
           activation.present();
  }

  bool operator==(const Epilogue&) const = default;
};

// Where a port's channels lie in a wider tensor, which is what the port's pointer then points at.
struct Slice {
  std::int32_t first = 0;
  std::int32_t pitch = 0;  // The wider tensor's channels. Zero for a port that is dense.

  // Of element i of the dense tensor.
  TWINFUSE_PORTABLE std::int64_t place(std::int64_t i, std::int64_t channels) const {
    return pitch == 0 ? i : i / channels * pitch + first + i % channels;
  }

  // Whether each row starts on a multiple of 16 bytes, whatever the type.
  bool is_aligned() const { return first % 8 == 0 && pitch % 8 == 0; }

  bool operator==(const Slice&) const = default;
};

struct Slices {
  Slice x = {}, z = {}, y = {}, dy = {}, dx = {};

  bool is_aligned() const {
    return x.is_aligned() && z.is_aligned() && y.is_aligned() && dy.is_aligned() && dx.is_aligned();
  }

  bool operator==(const Slices&) const = default;
};

}  // namespace twinfuse::core
