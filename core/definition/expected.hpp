// The expected value of any output element but a convolution's own.
#pragma once

#include "core/definition/gram.hpp"
#include "core/definition/layer_norm.hpp"
#include "core/definition/pooling.hpp"
#include "core/definition/statistics.hpp"

namespace twinfuse::core {

// How many sums the problem is taking, and how many terms each has.
TWINFUSE_PORTABLE std::int64_t sum_count(const Problem& problem) {
  return problem.by_rows ? summed_rows(problem.op) : summed_channels(problem.op);
}

TWINFUSE_PORTABLE std::int64_t sum_length(const Problem& problem) {
  return problem.by_rows ? summed_channels(problem.op) : summed_rows(problem.op);
}

TWINFUSE_PORTABLE void add_term(const Problem& problem, std::int64_t term, std::int64_t sum,
                                ChannelSums& sums) {
  const std::int64_t i = term * summed_channels(problem.op) + sum;
  if (problem.by_rows) {
    add_row_term(problem, sum, term, sums);
  } else if (takes_statistics(problem.op)) {
    add_statistics_term(problem, i, sum, sums);
  } else {
    add_gradient_term(problem, i, sum, sums);
  }
}

// y of kAdd or kBias.
TWINFUSE_PORTABLE Expected added(const Problem& problem, std::int64_t i) {
  const Op& op = problem.op;
  const double x = op.alpha1 * problem.input(Port::kX, i);
  const double z = op.residual == Residual::kNone ? 0 : op.alpha2 * problem.input(Port::kZ, i);
  const double rest =
      op.kind == OpKind::kAdd ? problem.input(Port::kY, i) : problem.input(Port::kBeta, i % op.shape.c);
  const double value = x + z + rest;
  return {op.relu ? relu(value) : value,
          problem.storage(value) + 8 * problem.math_unit() * (fabs(x) + fabs(z) + fabs(rest))};
}

// y or the mask of kTail or kNorm. A mask's value is 1 where the gradient passes.
TWINFUSE_PORTABLE Expected tail_output(const Problem& problem, Port port, std::int64_t i) {
  const Op& op = problem.op;
  const std::int64_t c = i % op.shape.c;
  const double x = problem.input(Port::kX, i);
  double value = 0, size = 0;
  if (op.kind == OpKind::kTail) {
    value = x * problem.input(Port::kScale, c) + problem.input(Port::kBias, c);
    size = fabs(x * problem.input(Port::kScale, c)) + fabs(problem.input(Port::kBias, c));
  } else {  // With the mean and invstd that the op wrote, which are judged on their own.
    const double mean = problem.output(Port::kMean, c), beta = problem.input(Port::kBeta, c);
    const double scale = problem.input(Port::kGamma, c) * problem.output(Port::kInvStd, c);
    value = (x - mean) * scale + beta;
    size = (fabs(x) + fabs(mean)) * fabs(scale) + fabs(beta);
  }
  // Unfused calls store the normalized value before they add to it.
  const double stored = op.kind == OpKind::kNorm && op.residual != Residual::kNone ? fabs(value) : 0;
  if (op.residual != Residual::kNone) {
    const bool scaled = op.residual == Residual::kScaled;
    const double z = problem.input(Port::kZ, i) * (scaled ? problem.input(Port::kZScale, c) : 1);
    const double z_bias = scaled ? problem.input(Port::kZBias, c) : 0;
    value += z + z_bias;
    size += fabs(z) + fabs(z_bias);
  }
  // With an f16 scale the arithmetic may be f16 too.
  const double unit = op.half_scale ? problem.unit() / 2 : 2 * problem.math_unit();
  if (port == Port::kMask) {
    const Decision gate = decide(value, size + stored * problem.unit() / unit / 4, unit, op.dtype);
    return {gate.passes ? 1.0 : 0.0, gate.doubtful ? 4.0 : 0.0};
  }
  if (op.centred) value = relu(value) - problem.output(Port::kPivot, c);
  return {op.relu && !op.centred ? relu(value) : value,
          problem.storage(fabs(value) + stored) + 8 * unit * size};
}

TWINFUSE_PORTABLE Expected channel_output(const Problem& problem, Port port, std::int64_t c) {
  if (port == Port::kMoment1) return batch_statistics(problem, c).mean;
  if (port == Port::kMoment2) return batch_statistics(problem, c).variance;
  if (port == Port::kPivot) return {pivot_of(problem.input(Port::kGamma, c), problem.input(Port::kBeta, c))};
  if (port == Port::kDGamma || port == Port::kDBeta || port == Port::kSums)
    return gradient_sum(problem, port, c);
  return port >= Port::kCoefDy ? gradient_coefficient(problem, port, c) : finalized(problem, port, c);
}

TWINFUSE_PORTABLE Expected expected(const Problem& problem, Port port, std::int64_t i) {
  if (problem.op.kind == OpKind::kLayerNorm) return layer_norm_output(problem, port, i);
  if (problem.op.kind == OpKind::kLayerNormGrad) return layer_norm_gradient(problem, port, i);
  if (problem.op.is_gram()) return GramDefinition(problem)(port, i);
  if (is_per_channel(port)) return channel_output(problem, port, i);
  switch (problem.op.kind) {
    case OpKind::kTail:
    case OpKind::kNorm:
      return tail_output(problem, port, i);
    case OpKind::kConvForward:
      return {problem.output(Port::kY, i) <= 0 ? 0.0 : 1.0};
    case OpKind::kReluMask:
      return {problem.input(Port::kY, i) <= 0 ? 0.0 : 1.0};
    case OpKind::kReluGrad:
      return gated(problem, i);
    case OpKind::kTailGrad:
      return port == Port::kDz ? gated(problem, i) : batch_norm_gradient(problem, i);
    case OpKind::kBnApply:
      return applied_coefficients(problem, i);
    case OpKind::kMaxPool:
      return max_pooled(problem, port, i);
    case OpKind::kMaxPoolGrad:
      return max_pool_gradient(problem, i);
    case OpKind::kAvgPool:
      return average_pooled(problem, i);
    case OpKind::kAvgPoolGrad:
      return average_pool_gradient(problem, i);
    default:
      return added(problem, i);
  }
}

// An output as it is compared: moments as mean and variance, and masks as one value an element.
TWINFUSE_PORTABLE double observed(const Problem& problem, const Args& args, Port port, std::int64_t i) {
  const Op& op = problem.op;
  if (port == Port::kMask)
    return mask_passes(args[port], op.gate, summed_rows(op), summed_channels(op), i) ? 1 : 0;
  if (port == Port::kArgmax && op.prologue) return value_at_argmax(problem, args, i);
  if (port == Port::kMoment1) return stored_statistics(problem, args, i).mean.value;
  if (port == Port::kMoment2) return stored_statistics(problem, args, i).variance.value;
  return load(args[port], port_dtype(op, port), i);
}

}  // namespace twinfuse::core
