// The general stages, forward and backward: a factor, and any activation.
#pragma once

#include "compat/definition/channel.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE double steepest(const ActivationStage& stage) { return fmax(kSteepest, fabs(stage.leak)); }

// y, or the activation's input at the port u. `input` has that one's tolerance as a stored value, since
// separate calls store it.
TWINFUSE_PORTABLE Expected activated(const auto& channel, Port port, Expected input) {
  if (!channel.general || channel.op.epilogue.activation.is_relu_or_none())
    return {channel.op.has_relu() ? relu(input.value) : input.value, input.tolerance};
  const ActivationStage stage = channel.op.epilogue.activation;
  if (port == Port::kU) return input;
  const Problem& problem = channel.problem;
  const Kinks kinks = stage.kinks();
  const auto [value, derivative] =
      activate_exactly(stage.function, stage.leak, input.value, kinks.inside(input.value));
  // Between two runs of a convolution the input is only an estimate.
  const bool smooth = channel.op.kind != OpKind::kConvForward &&
                      (kinks.count == 0 || kinks.distance(input.value) > input.tolerance);
  const double slope =
      smooth ? fmin(steepest(stage), fabs(derivative) + kSteepest * input.tolerance) : steepest(stage);
  return {value, slope * input.tolerance + problem.storage(value) +
                     32 * problem.math_unit() * (fabs(value) + fabs(input.value))};
}

// A value as it is stored, if the arithmetic before that may be off by its tolerance. Nearly always it then
// rounds the same way, which keeps the tolerance of a sum of such values tight.
TWINFUSE_PORTABLE Expected as_stored(DType dtype, Expected computed) {
  const auto [value, slack] = computed;
  return {rounded(dtype, value),
          slack == 0 ? 0 : rounded(dtype, value + slack) - rounded(dtype, value - slack)};
}

// `gradient` times the derivative of the op's activation, before that is rounded.
TWINFUSE_PORTABLE Expected times_derivative(const Channel& channel, const Element& at, Expected gradient) {
  const Op& op = channel.op;
  const ActivationStage stage = op.activation();
  if (stage.gate == Gate::kNone) return gradient;
  const Kinks kinks = stage.kinks();
  const double math = channel.problem.math_unit();
  double u = stage.has_input() ? channel.problem.input(Port::kU, channel.index(at.row)) : 0, size = 0;
  if (stage.gate == Gate::kRecompute) {
    const double scale = channel.gamma * channel.invstd;
    u = (at.x - channel.mean) * scale + channel.beta;
    size = (fabs(at.x) + fabs(channel.mean)) * fabs(scale) + fabs(channel.beta);
  }
  const Decision decision = stage.has_mask() ? Decision{at.mask_passes} : decide(kinks, u, size, op);
  const double derivative = activate_exactly(stage.function, stage.leak, u, decision.passes).derivative;
  const bool curved = kinks.count == 0 || (kinks.curvature != 0 && decision.passes);
  double slack = curved ? math * (8 * kSteepest * size + 32 * (1 + fmin(fabs(u), 20.0)))
                        : (derivative == 1 ? 0 : 4 * math * fabs(derivative));
  if (decision.doubtful) slack += steepest(stage) + 1;
  return {chain(gradient.value, derivative, decision.passes),
          slack * fabs(gradient.value) + (fabs(derivative) + slack) * gradient.tolerance};
}

// A stored gradient times the op's factor, as that is stored.
TWINFUSE_PORTABLE Expected times_factor(const Channel& channel, std::uint32_t row, Expected gradient) {
  if (channel.op.factor() == Factor::kNone) return gradient;
  const double factor = channel.factor(row), product = gradient.value * factor;
  return as_stored(channel.op.dtype, {product, gradient.tolerance * fabs(factor) +
                                                   2 * channel.problem.math_unit() * fabs(product)});
}

// The gradient that Prologue::excited makes of dy.
TWINFUSE_PORTABLE Expected excited(const Channel& channel, const Element& at) {
  const Problem& problem = channel.problem;
  const DType dtype = problem.op.dtype;
  const auto pixels = static_cast<std::uint32_t>(problem.op.shape.h * problem.op.shape.w);
  const std::uint32_t i = channel.index(at.row / pixels);
  const auto stored = [&](double value, double roundings, double slack = 0) {
    const Expected computed{value, slack + roundings * problem.math_unit() * fabs(value)};
    return problem.op.kind == OpKind::kBnApply ? computed : as_stored(dtype, computed);
  };
  const Expected product = stored(at.dy * problem.input(Port::kFactor, i), 2),
                 share = stored(problem.input(Port::kZ, i) / pixels, 4);
  return stored(product.value + share.value, 2, product.tolerance + share.tolerance);
}

// Element i of x, in channel c, as it would be stored after the op's prologue. For a sum of such values.
TWINFUSE_PORTABLE Expected summed_input(const Problem& problem, std::int64_t i, std::int64_t c) {
  const Op& op = problem.op;
  const double x = problem.input(Port::kX, i), math = problem.math_unit();
  if (!op.prologue.affine) return {x};
  const ActivationStage& stage = op.prologue.activation;
  const double scaled = x * problem.input(Port::kScale, c), bias = problem.input(Port::kBias, c);
  const double u = scaled + bias, moved = 2 * math * (fabs(scaled) + fabs(bias));
  if (!stage.present()) return as_stored(op.dtype, {u, moved});
  const double value = activate_exactly(stage.function, stage.leak, u, true).value;
  return as_stored(op.dtype, {value, steepest(stage) * moved + 8 * math * (fabs(value) + fabs(u))});
}

// Element i of kFactorGrad.
TWINFUSE_PORTABLE Expected factor_gradient(const Problem& problem, std::int64_t i) {
  const Op& op = problem.op;
  const Geometry& g = op.shape;
  const bool all_images = op.factor() == Factor::kChannel, all_channels = op.factor() == Factor::kImage;
  const std::int64_t rows = all_images ? g.rows() : g.h * g.w, channels = all_channels ? g.c : 1;
  const std::int64_t first_row = (all_channels ? i : i / g.c) * rows,
                     first_channel = all_channels ? 0 : i % g.c;
  double sum = 0, size = 0, slack = 0;
  for (std::int64_t c = first_channel; c < first_channel + channels; ++c) {
    for (std::int64_t row = first_row; row < first_row + rows; ++row) {
      const double dy = problem.input(Port::kDy, row * g.c + c);
      const Expected x = summed_input(problem, row * g.c + c, c);
      sum += dy * x.value;
      size += fabs(dy * x.value);
      slack += fabs(dy) * x.tolerance;
    }
  }
  const double stored = all_images ? smallest(DType::kF32) : problem.storage(sum);
  return {sum, stored + 4 * slack + 256 * problem.math_unit() * size};
}

}  // namespace twinfuse::core
