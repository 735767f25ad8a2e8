// The expected value of any output element but a convolution's own.
#pragma once

#include "compat/definition/excitation.hpp"
#include "compat/definition/gram.hpp"
#include "compat/definition/layer_norm.hpp"
#include "compat/definition/pooling.hpp"
#include "compat/definition/resampling.hpp"
#include "compat/definition/statistics.hpp"

namespace twinfuse::core {

// It is 1 where the gradient passes.
TWINFUSE_PORTABLE Expected mask_bit(Decision gate) {
  return {gate.passes ? 1.0 : 0.0, gate.doubtful ? 4.0 : 0.0};
}

// Of kAdd, kBias or kCopy.
TWINFUSE_PORTABLE Expected added(const auto& channel, Port port, const Element& at) {
  const Problem& problem = channel.problem;
  const Op& op = problem.op;
  const double factor = channel.factor(at.row), x = factor * op.epilogue.alpha * at.x,
               z = op.epilogue.residual_alpha * at.z;
  const double rest = op.kind == OpKind::kAdd ? at.old : factor * channel.beta, value = x + z + rest;
  if (port == Port::kMask)
    return mask_bit(decide(value, fabs(x) + fabs(z) + fabs(rest), 2 * problem.math_unit(), op));
  return activated(
      channel, port,
      {value, problem.storage(value) + 8 * problem.math_unit() * (fabs(x) + fabs(z) + fabs(rest))});
}

// y, u or the mask of kTail or kNorm.
TWINFUSE_PORTABLE Expected tail_output(const auto& channel, Port port, const Element& at) {
  const Problem& problem = channel.problem;
  const Op& op = problem.op;
  double value = 0, size = 0;
  if (op.kind == OpKind::kTail) {
    value = at.x * channel.scale + channel.bias;
    size = fabs(at.x * channel.scale) + fabs(channel.bias);
  } else {
    const double scale = channel.gamma * channel.invstd;
    value = (at.x - channel.mean) * scale + channel.beta;
    size = (fabs(at.x) + fabs(channel.mean)) * fabs(scale) + fabs(channel.beta);
  }
  // With an f16 scale the arithmetic may be f16 too.
  const double unit = op.half_scale ? problem.unit() / 2 : 2 * problem.math_unit();
  if (channel.general && op.epilogue.activates_first) {
    const Expected first = activated(channel, port, {value, problem.storage(value) + 8 * unit * size});
    const double factor = channel.factor(at.row), sum = first.value * factor + at.z;
    return {sum, fabs(factor) * first.tolerance + problem.storage(sum) + 8 * unit * fabs(at.z)};
  }
  value *= channel.factor(at.row);
  size *= fabs(channel.factor(at.row));
  // Unfused calls store the normalized value before they add to it.
  const double stored = op.kind == OpKind::kNorm && op.epilogue.residual != Residual::kNone ? fabs(value) : 0;
  const double z = at.z * channel.z_scale;
  value += z + channel.z_bias;
  size += fabs(z) + fabs(channel.z_bias);
  if (port == Port::kMask)
    return mask_bit(decide(value, size + stored * (problem.unit() / unit / 4), unit, op));
  if (op.epilogue.pivoted) value = relu(value) - channel.pivot;
  const Expected input{value, problem.storage(fabs(value) + stored) + 8 * unit * size};
  return op.epilogue.pivoted ? input : activated(channel, port, input);
}

TWINFUSE_PORTABLE Expected channel_output(const Problem& problem, Port port, std::int64_t c) {
  if (port == Port::kMoment1) return batch_statistics(problem, c).mean;
  if (port == Port::kMoment2) return batch_statistics(problem, c).variance;
  if (port == Port::kPivot) return {pivot_of(problem.op.dtype, problem.input(Port::kBeta, c))};
  if (port == Port::kDGamma || port == Port::kDBeta || port == Port::kSums)
    return gradient_sum(problem, port, c);
  const bool coefficient = port == Port::kCoefDy || port == Port::kCoefX || port == Port::kCoefBias;
  if (!coefficient) return finalized(problem, port, c);
  return gradient_coefficient(problem, port, c, gradient_sum(problem, Port::kDBeta, c),
                              gradient_sum(problem, Port::kDGamma, c));
}

// Whether an output is defined through a Channel, by expected_in_channel or convolution_result.
TWINFUSE_PORTABLE bool lies_in_channels(const Op& op, Port port) {
  using enum OpKind;
  const OpKind kind = op.kind;
  return !is_per_channel(port) &&
         (op.is_convolution() || kind == kTail || kind == kNorm || kind == kAdd || kind == kBias ||
          kind == kCopy || kind == kActivationMask || kind == kActivationGrad || kind == kTailGrad ||
          kind == kBnApply || kind == kMaxPool || kind == kPoolArgmax || kind == kMaxPoolGrad);
}

TWINFUSE_PORTABLE Expected expected_in_channel(const auto& channel, Port port, const Element& at,
                                               const GradientMeans& means) {
  using enum OpKind;
  const OpKind kind = channel.op.kind;
  if (kind == kTail || kind == kNorm) return tail_output(channel, port, at);
  if (kind == kConvForward || kind == kActivationMask)  // A mask.
    return {(channel.general ? channel.op.activation().kinks().inside(at.x) : !(at.x <= 0)) ? 1.0 : 0.0};
  if (kind == kActivationGrad || kind == kTailGrad || kind == kBnApply) {
    const bool as_given =
        kind == kBnApply && channel.op.gate() == Gate::kNone && !channel.op.prologue.excited;
    const Expected g = as_given ? Expected{at.dy} : gated(channel, port, at);
    if (kind == kBnApply) return applied_coefficients(channel, at, g);
    return kind == kTailGrad && port != Port::kDz ? batch_norm_gradient(channel, at, g, means) : g;
  }
  if (kind == kMaxPool || kind == kPoolArgmax) return max_pooled(channel, port, at.row);
  if (kind == kMaxPoolGrad) return max_pool_gradient(channel, at.row);
  return added(channel, port, at);
}

// The other outputs.
TWINFUSE_PORTABLE Expected expected(const Problem& problem, Port port, std::int64_t i) {
  using enum OpKind;
  const OpKind kind = problem.op.kind;
  if (problem.op.is_gram()) return GramDefinition(problem)(port, static_cast<int>(i));
  if (kind == kLayerNorm) return layer_norm_output(problem, port, i);
  if (kind == kLayerNormGrad) return layer_norm_gradient(problem, port, i);
  if (kind == kAvgPool) return average_pooled(problem, i);
  if (kind == kAvgPoolGrad) return average_pool_gradient(problem, i);
  if (kind == kResample || kind == kResampleGrad) return resampled(problem, static_cast<std::uint32_t>(i));
  if (kind == kShuffle) return shuffled(problem, static_cast<std::uint32_t>(i));
  if (kind == kFactorGrad) return factor_gradient(problem, i);
  if (kind == kPlaneSums) return plane_sum(problem, port, i);
  if (kind == kExcitedSums) return excited_sum(problem, port, i);
  if (kind == kFill) return {rounded(problem.op.dtype, problem.op.epilogue.alpha)};
  return channel_output(problem, port, i);
}

// One of those as it is compared: moments as mean and variance.
TWINFUSE_PORTABLE double observed(const Problem& problem, const Args& args, Port port, std::int64_t i) {
  if (port == Port::kMoment1) return stored_statistics(problem, args, i).mean.value;
  if (port == Port::kMoment2) return stored_statistics(problem, args, i).variance.value;
  return problem.read(args, port, i);
}

}  // namespace twinfuse::core
