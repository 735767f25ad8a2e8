// The expected value of any output element but a convolution's own.
#pragma once

#include "compat/definition/gram.hpp"
#include "compat/definition/layer_norm.hpp"
#include "compat/definition/pooling.hpp"
#include "compat/definition/statistics.hpp"

namespace twinfuse::core {

// y of kAdd or kBias.
TWINFUSE_PORTABLE Expected added(const Channel& channel, const Element& at) {
  const Problem& problem = channel.problem;
  const Op& op = problem.op;
  const double x = op.alpha1 * at.x, z = op.alpha2 * at.z,
               rest = op.kind == OpKind::kAdd ? at.old : channel.beta;
  const double value = x + z + rest;
  return {op.relu ? relu(value) : value,
          problem.storage(value) + 8 * problem.math_unit() * (fabs(x) + fabs(z) + fabs(rest))};
}

// y or the mask of kTail or kNorm. A mask's value is 1 where the gradient passes.
TWINFUSE_PORTABLE Expected tail_output(const Channel& channel, Port port, const Element& at) {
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
  // Unfused calls store the normalized value before they add to it.
  const double stored = op.kind == OpKind::kNorm && op.residual != Residual::kNone ? fabs(value) : 0;
  const double z = at.z * channel.z_scale;
  value += z + channel.z_bias;
  size += fabs(z) + fabs(channel.z_bias);
  // With an f16 scale the arithmetic may be f16 too.
  const double unit = op.half_scale ? problem.unit() / 2 : 2 * problem.math_unit();
  if (port == Port::kMask) {
    const Decision gate = decide(value, size + stored * (problem.unit() / unit / 4), unit, op);
    return {gate.passes ? 1.0 : 0.0, gate.doubtful ? 4.0 : 0.0};
  }
  if (op.pivoted) value = relu(value) - channel.pivot;
  return {op.relu && !op.pivoted ? relu(value) : value,
          problem.storage(fabs(value) + stored) + 8 * unit * size};
}

TWINFUSE_PORTABLE Expected channel_output(const Problem& problem, Port port, std::int64_t c) {
  if (port == Port::kMoment1) return batch_statistics(problem, c).mean;
  if (port == Port::kMoment2) return batch_statistics(problem, c).variance;
  if (port == Port::kPivot) return {pivot_of(problem.op.dtype, problem.input(Port::kBeta, c))};
  if (port == Port::kDGamma || port == Port::kDBeta || port == Port::kSums)
    return gradient_sum(problem, port, c);
  return port >= Port::kCoefDy ? gradient_coefficient(problem, port, c) : finalized(problem, port, c);
}

// Whether an output is defined through a Channel, by expected_in_channel or convolution_result.
TWINFUSE_PORTABLE bool lies_in_channels(const Op& op, Port port) {
  return !is_per_channel(port) && !op.is_layer_norm() && !op.is_gram() && op.kind != OpKind::kAvgPool &&
         op.kind != OpKind::kAvgPoolGrad;
}

TWINFUSE_PORTABLE Expected expected_in_channel(const Channel& channel, Port port, const Element& at,
                                               const GradientMeans& means) {
  switch (channel.op.kind) {
    case OpKind::kTail:
    case OpKind::kNorm:
      return tail_output(channel, port, at);
    case OpKind::kConvForward:
    case OpKind::kReluMask:
      return {at.x <= 0 ? 0.0 : 1.0};
    case OpKind::kReluGrad:
      return gated(channel, at);
    case OpKind::kTailGrad:
      return port == Port::kDz ? gated(channel, at) : batch_norm_gradient(channel, at, means);
    case OpKind::kBnApply:
      return applied_coefficients(channel, at);
    case OpKind::kMaxPool:
      return max_pooled(channel, port, at.row);
    case OpKind::kMaxPoolGrad:
      return max_pool_gradient(channel, at.row);
    default:
      return added(channel, at);
  }
}

// The other outputs.
TWINFUSE_PORTABLE Expected expected(const Problem& problem, Port port, std::int64_t i) {
  if (problem.op.is_gram()) return GramDefinition(problem)(port, static_cast<int>(i));
  if (problem.op.kind == OpKind::kLayerNorm) return layer_norm_output(problem, port, i);
  if (problem.op.kind == OpKind::kLayerNormGrad) return layer_norm_gradient(problem, port, i);
  if (problem.op.kind == OpKind::kAvgPool) return average_pooled(problem, i);
  if (problem.op.kind == OpKind::kAvgPoolGrad) return average_pool_gradient(problem, i);
  return channel_output(problem, port, i);
}

// One of those as it is compared: moments as mean and variance.
TWINFUSE_PORTABLE double observed(const Problem& problem, const Args& args, Port port, std::int64_t i) {
  if (port == Port::kMoment1) return stored_statistics(problem, args, i).mean.value;
  if (port == Port::kMoment2) return stored_statistics(problem, args, i).variance.value;
  return problem.read(args, port, i);
}

}  // namespace twinfuse::core
