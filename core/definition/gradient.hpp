// The backward pass of ReLU and batch norm.
#pragma once

#include "core/definition/pooling.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE bool takes_gradient_sums(const Op& op) {
  return op.bn_sums || op.kind == OpKind::kBnSums || op.kind == OpKind::kBiasGrad ||
         op.kind == OpKind::kProducts || op.kind == OpKind::kLayerNormGrad ||
         (op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain);
}

struct Normalized {
  double value = 0;
  double size = 0;  // Before x and the mean cancel.
};

TWINFUSE_PORTABLE Normalized normalized(const Problem& problem, std::int64_t i, std::int64_t c) {
  if (problem.op.kind == OpKind::kBiasGrad || problem.op.kind == OpKind::kProducts) return {};
  const std::int64_t line = problem.op.is_layer_norm() ? i / problem.op.shape.c : c;
  const double x = problem.input(Port::kX, i), mean = problem.input(Port::kMean, line);
  const double invstd = problem.input(Port::kInvStd, line);
  return {(x - mean) * invstd, (fabs(x) + fabs(mean)) * invstd};
}

// The gradient that reaches element i, before the gate.
TWINFUSE_PORTABLE double arriving(const Problem& problem, std::int64_t i) {
  const Op& op = problem.op;
  if (op.pooled) return round_to(op.dtype, max_pool_gradient(problem, i).value);
  return problem.input(op.gram ? Port::kX : Port::kDy, i) + (op.add ? problem.input(Port::kDx, i) : 0);
}

TWINFUSE_PORTABLE void add_gradient_term(const Problem& problem, std::int64_t i, std::int64_t c,
                                         ChannelSums& sums) {
  const Op& op = problem.op;
  const Decision gate = gate_at(problem, i);
  // A data gradient's sums are judged against the gated dx that it wrote, which is judged on its own.
  const double ungated = op.bn_sums ? problem.output(Port::kDx, i) : arriving(problem, i);
  const double g = gate.passes || op.bn_sums ? ungated : 0;
  const Normalized xhat = normalized(problem, i, c);
  sums.slots[ChannelSums::kFirst] += g;
  sums.slots[ChannelSums::kSecond] += g * xhat.value;
  sums.slots[ChannelSums::kFirstSquares] += g * g;
  sums.slots[ChannelSums::kSecondSquares] += g * g * xhat.value * xhat.value;
  sums.slots[ChannelSums::kFirstSize] += fabs(g);
  sums.slots[ChannelSums::kSecondSize] += fabs(g) * xhat.size;
  if (gate.doubtful && !op.bn_sums) {
    sums.slots[ChannelSums::kFirstDoubt] += fabs(ungated);
    sums.slots[ChannelSums::kSecondDoubt] += fabs(ungated * xhat.value);
  }
}

// dbeta or dgamma.
TWINFUSE_PORTABLE Expected gradient_sum(const Problem& problem, Port port, std::int64_t c) {
  // Each slot of dgamma follows the matching one of dbeta.
  const double* slots = problem.sums[c].slots + (port == Port::kDGamma ? 1 : 0);
  const double sum = slots[ChannelSums::kFirst];
  double tolerance = 64 * problem.math_unit() * slots[ChannelSums::kFirstSize] +
                     4 * slots[ChannelSums::kFirstDoubt] + smallest(DType::kF32);
  if (problem.op.bn_sums) {  // An epilogue sums dx before it rounds it.
    tolerance += 4 * problem.unit() * (fabs(sum) + sqrt(slots[ChannelSums::kFirstSquares])) +
                 4 * smallest(problem.op.dtype) * sqrt(static_cast<double>(problem.op.shape.rows()));
  }
  return {sum, tolerance};
}

TWINFUSE_PORTABLE Expected gradient_coefficient(const Problem& problem, Port port, std::int64_t c) {
  const double math = 16 * problem.math_unit(), invstd = problem.input(Port::kInvStd, c);
  const double scale = problem.input(Port::kGamma, c) * invstd, floor = smallest(DType::kF32);
  if (port == Port::kCoefDy) return {scale, math * fabs(scale) + floor};
  const double per_row = -scale / static_cast<double>(problem.op.shape.rows());
  const Expected dgamma = gradient_sum(problem, Port::kDGamma, c);
  const Expected slope{per_row * invstd * dgamma.value, fabs(per_row * invstd) * dgamma.tolerance + floor};
  if (port == Port::kCoefX) return slope;
  const Expected dbeta = gradient_sum(problem, Port::kDBeta, c);
  const double mean = problem.input(Port::kMean, c);
  return {per_row * dbeta.value - slope.value * mean,
          fabs(per_row) * dbeta.tolerance + slope.tolerance * fabs(mean) + floor};
}

// dy after the gate.
TWINFUSE_PORTABLE Expected gated(const Problem& problem, std::int64_t i) {
  const Decision gate = gate_at(problem, i);
  const Op& op = problem.op;
  const double dy = op.alpha1 * arriving(problem, i);
  const bool copied = op.alpha1 == 1 && !op.add && !op.pooled;
  return {gate.passes ? dy : 0, problem.storage(copied ? 0 : dy) + (gate.doubtful ? 4 * fabs(dy) : 0)};
}

// dx of kTailGrad.
TWINFUSE_PORTABLE Expected batch_norm_gradient(const Problem& problem, std::int64_t i) {
  const std::int64_t c = i % problem.op.shape.c;
  const double scale = problem.input(Port::kGamma, c) * problem.input(Port::kInvStd, c);
  const double math = 16 * problem.math_unit();
  Expected inner = gated(problem, i);
  inner.tolerance += math * fabs(inner.value);
  if (problem.op.mode == Mode::kTrain) {
    const auto rows = static_cast<double>(problem.op.shape.rows());
    const Expected dbeta = gradient_sum(problem, Port::kDBeta, c);
    const Expected dgamma = gradient_sum(problem, Port::kDGamma, c);
    const Normalized xhat = normalized(problem, i, c);
    inner.value -= (dbeta.value + xhat.value * dgamma.value) / rows;
    inner.tolerance +=
        (dbeta.tolerance + fabs(xhat.value) * dgamma.tolerance + math * xhat.size * fabs(dgamma.value)) /
        rows;
  }
  return {scale * inner.value, fabs(scale) * inner.tolerance + problem.storage(scale * inner.value)};
}

TWINFUSE_PORTABLE Expected applied_coefficients(const Problem& problem, std::int64_t i) {
  const std::int64_t c = i % problem.op.shape.c;
  const double first = problem.input(Port::kCoefDy, c) * problem.input(Port::kDy, i);
  const double second = problem.input(Port::kCoefX, c) * problem.input(Port::kX, i);
  const double third = problem.input(Port::kCoefBias, c), value = first + second + third;
  return {value,
          problem.storage(value) + 8 * problem.math_unit() * (fabs(first) + fabs(second) + fabs(third))};
}

}  // namespace twinfuse::core
