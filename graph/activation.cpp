// The activations and their gradients as pointwise ops. Those that have no mode are put together from others.
#include "graph/ops.hpp"

namespace twinfuse::graph {
namespace {

Tensor with_constant(Pattern& pattern, cudnnPointwiseMode_t mode, const Tensor& x, double value,
                     const std::optional<Tensor>& into = {}) {
  return pattern.pointwise(mode, x, pattern.constant(static_cast<float>(value)), into);
}

// x, but `other` wherever the condition holds.
Tensor replace(Pattern& pattern, const Tensor& condition, const Tensor& other, const Tensor& x,
               const std::optional<Tensor>& into = {}) {
  return pattern.select(pattern.pointwise(CUDNN_POINTWISE_LOGICAL_NOT, condition, {}), x, other, into);
}

// x, but `bound` wherever x compares so with it. Unlike a minimum or a maximum, that keeps a NaN.
Tensor clip(Pattern& pattern, cudnnPointwiseMode_t comparison, const Tensor& x, double bound,
            const std::optional<Tensor>& into = {}) {
  const Tensor beyond = with_constant(pattern, comparison, x, bound);
  return replace(pattern, beyond, pattern.constant(static_cast<float>(bound)), x, into);
}

Tensor hardsigmoid(Pattern& pattern, const Tensor& u, const std::optional<Tensor>& into) {
  const Tensor shifted = with_constant(pattern, CUDNN_POINTWISE_ADD, u, 3);
  const Tensor clipped =
      clip(pattern, CUDNN_POINTWISE_CMP_GE, clip(pattern, CUDNN_POINTWISE_CMP_LE, shifted, 0), 6);
  return with_constant(pattern, CUDNN_POINTWISE_MUL, clipped, 1.0 / 6, into);
}

// cuDNN's tanh, also within its GELU, is good to about five digits. So the tanh GELU and mish go by the
// sigmoid.
using core::kGeluFirst, core::kGeluThird;

// x * (first + third * u^2).
Tensor times_quadratic(Pattern& pattern, const Tensor& x, const Tensor& u, double first, double third) {
  const Tensor square =
      pattern.pointwise(CUDNN_POINTWISE_MUL, with_constant(pattern, CUDNN_POINTWISE_MUL, u, third), u);
  return pattern.pointwise(CUDNN_POINTWISE_MUL, with_constant(pattern, CUDNN_POINTWISE_ADD, square, first),
                           x);
}

Tensor subtracted_from(Pattern& pattern, double constant, const Tensor& x) {
  return with_constant(pattern, CUDNN_POINTWISE_ADD, with_constant(pattern, CUDNN_POINTWISE_MUL, x, -1),
                       constant);
}

// tanh(softplus(u)), where s is sigmoid(u).
Tensor mish_share(Pattern& pattern, const Tensor& s) {
  const Tensor top = pattern.pointwise(CUDNN_POINTWISE_MUL, subtracted_from(pattern, 2, s), s);
  return pattern.pointwise(CUDNN_POINTWISE_DIV, top, subtracted_from(pattern, 2, top));
}

// The gradient through u * share, where `slope` is the share's derivative.
Tensor chain_through_share(Pattern& pattern, const Tensor& dy, const Tensor& u, const Tensor& share,
                           const Tensor& slope, const std::optional<Tensor>& into) {
  const Tensor derivative =
      pattern.pointwise(CUDNN_POINTWISE_ADD, pattern.pointwise(CUDNN_POINTWISE_MUL, slope, u), share);
  return pattern.pointwise(CUDNN_POINTWISE_MUL, dy, derivative, into);
}

// The backward modes do not say which side a kink belongs to, so here each piece is chosen by a comparison.
Tensor piecewise_gradient(Pattern& pattern, const core::Kinks& kinks, const Tensor& dy, const Tensor& u,
                          const std::optional<Tensor>& into) {
  const auto times = [&](double factor) {
    return factor == 0   ? pattern.constant(0.0F)
           : factor == 1 ? dy
                         : with_constant(pattern, CUDNN_POINTWISE_MUL, dy, factor);
  };
  const auto curved = [&] {
    const Tensor rise = with_constant(pattern, CUDNN_POINTWISE_MUL, u, kinks.curvature);
    return pattern.pointwise(CUDNN_POINTWISE_MUL, dy,
                             with_constant(pattern, CUDNN_POINTWISE_ADD, rise, kinks.slope));
  };
  Tensor value = kinks.curvature != 0 ? curved() : times(kinks.slope);
  if (kinks.count > 1) {
    const Tensor above = times(kinks.above);
    value = replace(pattern, with_constant(pattern, CUDNN_POINTWISE_CMP_GE, u, kinks.high), above, value);
  }
  const Tensor below = times(kinks.below);
  return replace(pattern, with_constant(pattern, CUDNN_POINTWISE_CMP_LE, u, kinks.low), below, value, into);
}

}  // namespace

Tensor activate(Pattern& pattern, const core::ActivationStage& stage, const Tensor& u, const Tensor& into) {
  switch (stage.function) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return pattern.pointwise(CUDNN_POINTWISE_RELU_FWD, u, {}, into);
    case Activation::kRelu6:
      return clip(pattern, CUDNN_POINTWISE_CMP_GE, clip(pattern, CUDNN_POINTWISE_CMP_LE, u, 0), 6, into);
    case Activation::kLeakyRelu: {
      const Tensor leaked = with_constant(pattern, CUDNN_POINTWISE_MUL, u, stage.leak);
      return replace(pattern, with_constant(pattern, CUDNN_POINTWISE_CMP_LE, u, 0), leaked, u, into);
    }
    case Activation::kSilu:
      return pattern.pointwise(CUDNN_POINTWISE_SWISH_FWD, u, {}, into);
    case Activation::kHardswish:
      return pattern.pointwise(CUDNN_POINTWISE_MUL, hardsigmoid(pattern, u, {}), u, into);
    case Activation::kHardsigmoid:
      return hardsigmoid(pattern, u, into);
    case Activation::kSigmoid:
      return pattern.pointwise(CUDNN_POINTWISE_SIGMOID_FWD, u, {}, into);
    case Activation::kGelu:
      return pattern.pointwise(CUDNN_POINTWISE_GELU_FWD, u, {}, into);
    case Activation::kGeluTanh: {
      const Tensor inner = times_quadratic(pattern, u, u, kGeluFirst, kGeluThird);
      return pattern.pointwise(CUDNN_POINTWISE_MUL, pattern.pointwise(CUDNN_POINTWISE_SIGMOID_FWD, inner, {}),
                               u, into);
    }
    case Activation::kMish:
      return pattern.pointwise(CUDNN_POINTWISE_MUL,
                               mish_share(pattern, pattern.pointwise(CUDNN_POINTWISE_SIGMOID_FWD, u, {})), u,
                               into);
  }
  return u;
}

bool breaks_mask_rule(const Op& op) {
  return op.has_mask() && (op.activation() != core::gated_relu(core::Gate::kBits) || op.shape.c % 8 != 0);
}

void write_mask(Pattern& pattern, const Tensor& y) {
  with_constant(pattern, CUDNN_POINTWISE_CMP_GT, y, 0, pattern.port(Port::kMask));
}

// After a data gradient, that is faster than multiplying by the mask.
void apply_mask(Pattern& pattern, const Tensor& dy, const Tensor& into) {
  pattern.select(pattern.port(Port::kMask), dy, pattern.constant(0.0F), into);
}

Tensor chain(Pattern& pattern, const core::ActivationStage& stage, const Tensor& dy, const Tensor& u,
             const std::optional<Tensor>& into) {
  switch (stage.function) {
    case Activation::kRelu:
      return pattern.pointwise(CUDNN_POINTWISE_RELU_BWD, dy, u, into);
    case Activation::kSilu:
      return pattern.pointwise(CUDNN_POINTWISE_SWISH_BWD, dy, u, into);
    case Activation::kSigmoid:
      return pattern.pointwise(CUDNN_POINTWISE_SIGMOID_BWD, dy, u, into);
    case Activation::kGelu:
      return pattern.pointwise(CUDNN_POINTWISE_GELU_BWD, dy, u, into);
    case Activation::kGeluTanh: {
      const Tensor s = pattern.pointwise(CUDNN_POINTWISE_SIGMOID_FWD,
                                         times_quadratic(pattern, u, u, kGeluFirst, kGeluThird), {});
      const Tensor slope = pattern.pointwise(CUDNN_POINTWISE_MUL, subtracted_from(pattern, 1, s), s);
      return chain_through_share(pattern, dy, u, s,
                                 times_quadratic(pattern, slope, u, kGeluFirst, 3 * kGeluThird), into);
    }
    case Activation::kMish: {
      const Tensor s = pattern.pointwise(CUDNN_POINTWISE_SIGMOID_FWD, u, {}), t = mish_share(pattern, s);
      const Tensor below = subtracted_from(pattern, 1, t);
      const Tensor slope =
          pattern.pointwise(CUDNN_POINTWISE_MUL, below, with_constant(pattern, CUDNN_POINTWISE_ADD, t, 1));
      return chain_through_share(pattern, dy, u, t, pattern.pointwise(CUDNN_POINTWISE_MUL, slope, s), into);
    }
    case Activation::kNone:
    case Activation::kRelu6:
    case Activation::kLeakyRelu:
    case Activation::kHardswish:
    case Activation::kHardsigmoid:
      break;
  }
  return piecewise_gradient(pattern, stage.kinks(), dy, u, into);
}

}  // namespace twinfuse::graph
