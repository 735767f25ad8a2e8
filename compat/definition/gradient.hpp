// The backward pass of activations and batch norm.
#pragma once

#include "compat/definition/pooling.hpp"
#include "compat/definition/stages.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE bool takes_gradient_sums(const Op& op) {
  return op.epilogue.bn_sums || op.kind == OpKind::kBnSums || op.kind == OpKind::kBiasGrad ||
         op.kind == OpKind::kProducts || op.kind == OpKind::kLayerNormGrad ||
         (op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain);
}

struct Normalized {
  double value = 0;
  double size = 0;  // Before x and the mean cancel.
};

TWINFUSE_PORTABLE Normalized normalized(double x, double mean, double invstd) {
  return {(x - mean) * invstd, (fabs(x) + fabs(mean)) * invstd};
}

// The gradient that reaches an element, before the gate. The parts of a pooled one may cancel, so their sum
// has a tolerance of its own, unless they have 16 bits and add up in f32.
TWINFUSE_PORTABLE Expected arriving(const Channel& channel, const Element& at) {
  const Op& op = channel.op;
  if (op.kind == OpKind::kProducts && op.prologue.factor != Factor::kNone)
    return {at.dy *
            image_factor(channel.problem, at.row / static_cast<std::uint32_t>(channel.p * channel.q))};
  if (op.family() != Family::kNormGradient || !op.prologue.unpool) return {at.dy + at.old};
  const Expected sum = max_pool_gradient(channel, at.row);
  return {rounded(op.dtype, sum.value), is_16_bit(op.dtype) ? 0 : sum.tolerance};
}

TWINFUSE_PORTABLE bool is_unrounded(const Op& op) {
  return op.kind == OpKind::kBnApply && op.prologue.excited;
}

// With general stages: that gradient after the gate, and unless it is for dz after the factor too.
TWINFUSE_PORTABLE Expected after_stages(const Channel& channel, Port port, const Element& at) {
  const Expected given = channel.op.prologue.excited ? excited(channel, at) : arriving(channel, at);
  const Expected computed = times_derivative(channel, at, given);
  if (is_unrounded(channel.op)) return computed;
  const Expected gated = as_stored(channel.op.dtype, computed);
  return port == Port::kDz ? gated : times_factor(channel, at.row, gated);
}

// The terms of one channel's dbeta and dgamma. See Channel for the argument.
template <bool kMayBeGeneral>
class TermsOfGradient {
 public:
  using Task = Problem;
  using Fetched = RawElement;
  static constexpr int kBatch = 4;

  TWINFUSE_PORTABLE TermsOfGradient(const Problem& problem, std::uint32_t c)
      : channel_(problem, c, summed_sources(problem)) {}

  TWINFUSE_PORTABLE RawElement fetch(std::uint32_t row) const { return channel_.fetch(row); }

  TWINFUSE_PORTABLE void add(std::uint32_t row, const RawElement& raw, ChannelSums& sums) const {
    const Problem& problem = channel_.problem;
    const Element at = channel_.element(row, raw);
    const bool general =
        channel_.general && !problem.op.epilogue.bn_sums && problem.op.kind != OpKind::kProducts;
    const Decision gate = general || problem.op.epilogue.bn_sums ? Decision{} : channel_.gate(at);
    const auto [ungated, slack] = general ? after_stages(channel_, Port::kDx, at) : arriving(channel_, at);
    const double g = gate.passes ? ungated : 0;
    const Normalized xhat = problem.op.is_layer_norm() ? normalized(at.x, problem.input(Port::kMean, row),
                                                                    problem.input(Port::kInvStd, row))
                                                       : normalized(at.x, channel_.mean, channel_.invstd);
    const double weighted = g * xhat.value;
    sums.slots[ChannelSums::kFirst] += g;
    sums.slots[ChannelSums::kSecond] += weighted;
    sums.slots[ChannelSums::kFirstSquares] += g * g;
    sums.slots[ChannelSums::kSecondSquares] += weighted * weighted;
    sums.slots[ChannelSums::kFirstSize] += fabs(g);
    sums.slots[ChannelSums::kSecondSize] +=
        problem.exact && !problem.op.is_layer_norm() ? fabs(weighted) : fabs(g) * xhat.size;
    if (gate.doubtful) {
      sums.slots[ChannelSums::kFirstDoubt] += fabs(ungated);
      sums.slots[ChannelSums::kSecondDoubt] += fabs(ungated * xhat.value);
    }
    if (slack != 0) {  // gradient_sum takes these slots four times, a margin that a pool's slack has already.
      const double doubt = general ? slack : slack / 4;
      sums.slots[ChannelSums::kFirstDoubt] += doubt;
      sums.slots[ChannelSums::kSecondDoubt] += doubt * fabs(xhat.value);
    }
  }

 private:
  TWINFUSE_PORTABLE static Sources summed_sources(const Problem& problem) {
    // A data gradient's sums are judged against the gated dx that it wrote, which is judged on its own.
    if (problem.op.epilogue.bn_sums) return {.x = problem.in[Port::kX], .dy = problem.out[Port::kDx]};
    if (problem.op.kind == OpKind::kProducts)
      return {.dy = problem.op.gram ? problem.in[Port::kX] : problem.in[Port::kDy]};
    const Sources all = sources_of(problem);
    return {.x = all.x, .dy = all.dy, .mask = all.mask};
  }

  ChannelFor<kMayBeGeneral> channel_;
};

using GradientTerms = TermsOfGradient<true>;

// dbeta or dgamma.
TWINFUSE_PORTABLE Expected gradient_sum(const Problem& problem, Port port, std::int64_t c) {
  // Each slot of dgamma follows the matching one of dbeta.
  const double* slots = problem.sums[c].slots + (port == Port::kDGamma ? 1 : 0);
  const Op& op = problem.op;
  const double sum = slots[ChannelSums::kFirst], size = slots[ChannelSums::kFirstSize];
  const double adding = op.kind == OpKind::kProducts ? drift(problem, op.shape.rows())
                                                     : chain_length(problem) * problem.math_unit();
  double tolerance = (64 * problem.math_unit() + adding) * size + 4 * slots[ChannelSums::kFirstDoubt] +
                     smallest(DType::kF32);
  // Sums of dx before it is rounded. On a flat area those roundings all go one way.
  if (op.epilogue.bn_sums && !problem.exact) {
    const auto rows = static_cast<double>(op.shape.rows());
    const double rounded =
        problem.noisy ? 4 * (fabs(sum) + sqrt(slots[ChannelSums::kFirstSquares])) : 2 * size;
    tolerance += problem.unit() * rounded + smallest(op.dtype) * (problem.noisy ? 4 * sqrt(rows) : 2 * rows);
  }
  return {sum, tolerance};
}

TWINFUSE_PORTABLE Expected gradient_coefficient(const Problem& problem, Port port, std::int64_t c,
                                                Expected dbeta, Expected dgamma) {
  const double math = 16 * problem.math_unit(), invstd = problem.input(Port::kInvStd, c);
  const double scale = problem.input(Port::kGamma, c) * invstd, floor = smallest(DType::kF32);
  if (port == Port::kCoefDy) return {scale, math * fabs(scale) + floor};
  const double per_row = -scale / static_cast<double>(problem.op.shape.rows());
  const Expected slope{per_row * invstd * dgamma.value, fabs(per_row * invstd) * dgamma.tolerance + floor};
  if (port == Port::kCoefX) return slope;
  const double mean = problem.input(Port::kMean, c);
  return {per_row * dbeta.value - slope.value * mean,
          fabs(per_row) * dbeta.tolerance + slope.tolerance * fabs(mean) + floor};
}

// dy after the gate, and for dx after the factor.
TWINFUSE_PORTABLE Expected gated(const auto& channel, Port port, const Element& at) {
  if (channel.general) {
    const auto [value, slack] = after_stages(channel, port, at);
    return {value, (is_unrounded(channel.op) ? 0 : channel.problem.storage(value)) + 4 * slack};
  }
  const Decision gate = channel.gate(at);
  const Op& op = channel.op;
  const auto [dy, slack] = arriving(channel, at);
  const bool copied = !op.epilogue.accumulate && !op.prologue.unpool;
  const double tolerance = channel.problem.storage(copied ? 0 : dy) + (gate.doubtful ? 4 * fabs(dy) : 0);
  return {gate.passes ? dy : 0, slack != 0 ? tolerance + slack : tolerance};
}

// dbeta / M and dgamma / M, which a training kTailGrad takes off the gradient.
struct GradientMeans {
  Expected dbeta = {}, dgamma = {};
};

TWINFUSE_PORTABLE GradientMeans gradient_means(const Problem& problem, std::int64_t c) {
  const auto rows = static_cast<double>(problem.op.shape.rows());
  const Expected dbeta = gradient_sum(problem, Port::kDBeta, c),
                 dgamma = gradient_sum(problem, Port::kDGamma, c);
  return {{dbeta.value / rows, dbeta.tolerance / rows}, {dgamma.value / rows, dgamma.tolerance / rows}};
}

// dx of kTailGrad, from the gated gradient.
TWINFUSE_PORTABLE Expected batch_norm_gradient(const Channel& channel, const Element& at, Expected inner,
                                               const GradientMeans& means) {
  const Problem& problem = channel.problem;
  const double scale = channel.gamma * channel.invstd, math = 16 * problem.math_unit();
  inner.tolerance += math * fabs(inner.value);
  if (problem.op.mode == Mode::kTrain) {
    const Normalized xhat = normalized(at.x, channel.mean, channel.invstd);
    inner.value -= means.dbeta.value + xhat.value * means.dgamma.value;
    inner.tolerance += means.dbeta.tolerance + fabs(xhat.value) * means.dgamma.tolerance +
                       math * xhat.size * fabs(means.dgamma.value);
  }
  return {scale * inner.value, fabs(scale) * inner.tolerance + problem.storage(scale * inner.value)};
}

TWINFUSE_PORTABLE Expected applied_coefficients(const Channel& channel, const Element& at, Expected g) {
  const Problem& problem = channel.problem;
  const double first = channel.coef_dy * g.value, second = channel.coef_x * at.x, third = channel.coef_bias;
  const double own = first + second + third, value = own + at.old;
  // Separate calls store the gradient before they add it.
  const double stored = problem.op.epilogue.accumulate ? fabs(own) + fabs(value) : value;
  return {value, problem.storage(stored) + fabs(channel.coef_dy) * g.tolerance +
                     8 * problem.math_unit() * (fabs(first) + fabs(second) + fabs(third))};
}

}  // namespace twinfuse::core
