// The expected value of any output element but a convolution's own.
#pragma once

#include "core/definition/gradient.hpp"
#include "core/definition/pooling.hpp"
#include "core/definition/statistics.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE void add_term(const Problem& problem, std::int64_t row, std::int64_t c, ChannelSums& sums) {
  const std::int64_t i = row * summed_channels(problem.op) + c;
  if (takes_statistics(problem.op)) {
    add_statistics_term(problem, i, c, sums);
  } else {
    add_gradient_term(problem, i, c, sums);
  }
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
  return {op.relu ? relu(value) : value, problem.storage(fabs(value) + stored) + 8 * unit * size};
}

TWINFUSE_PORTABLE Expected channel_output(const Problem& problem, Port port, std::int64_t c) {
  if (port == Port::kMoment1) return batch_statistics(problem, c).mean;
  if (port == Port::kMoment2) return batch_statistics(problem, c).variance;
  if (port == Port::kDGamma || port == Port::kDBeta) return gradient_sum(problem, port, c);
  return port >= Port::kCoefDy ? gradient_coefficient(problem, port, c) : finalized(problem, port, c);
}

TWINFUSE_PORTABLE Expected expected(const Problem& problem, Port port, std::int64_t i) {
  if (is_per_channel(port)) return channel_output(problem, port, i);
  double sum = 0;
  switch (problem.op.kind) {
    case OpKind::kTail:
    case OpKind::kNorm:
      return tail_output(problem, port, i);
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
    case OpKind::kAdd:
      sum = problem.input(Port::kX, i) + problem.input(Port::kY, i);
      break;
    default:
      sum = problem.input(Port::kX, i) + problem.input(Port::kBeta, i % problem.op.shape.c);  // kBias
  }
  return {sum, problem.storage(sum)};
}

// An output as it is compared: moments as mean and variance, and masks as one value an element.
TWINFUSE_PORTABLE double observed(const Problem& problem, const Args& args, Port port, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  if (port == Port::kMask)
    return mask_passes(args[port], problem.op.gate, g.rows(), g.c, i / g.c, i % g.c) ? 1 : 0;
  if (port == Port::kMoment1) return stored_statistics(problem, args, i).mean.value;
  if (port == Port::kMoment2) return stored_statistics(problem, args, i).variance.value;
  return load(args[port], port_dtype(problem.op, port), i);
}

}  // namespace twinfuse::core
