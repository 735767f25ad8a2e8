// kPlaneSums and kExcitedSums.
#pragma once

#include "compat/definition/gradient.hpp"

namespace twinfuse::core {

// Element i of dfactor or of the products.
TWINFUSE_PORTABLE Expected plane_sum(const Problem& problem, Port port, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const bool of_factor = port == Port::kDFactor;
  const std::int64_t plane = i / g.c, image = of_factor ? plane : plane / kPlaneSumCount;
  const bool with_dy = of_factor || plane % kPlaneSumCount < 2, with_x = plane % 2 == 1;
  const Channel channel(problem, static_cast<std::uint32_t>(i % g.c),
                        {.x = problem.in[Port::kX], .dy = problem.in[Port::kDy]});
  const ActivationStage stage = problem.op.activation();
  const double math = problem.math_unit(), scale = channel.gamma * channel.invstd;
  double sum = 0, slack = 0;
  for (std::int64_t pixel = 0; pixel < g.h * g.w; ++pixel) {
    const auto row = static_cast<std::uint32_t>(image * g.h * g.w + pixel);
    const Element at = channel.element(row, channel.fetch(row));
    const double centred = at.x - channel.mean, dy = with_dy ? at.dy : 1;
    Expected term;
    if (of_factor) {
      const double u = centred * scale + channel.beta, size = fabs(centred * scale) + fabs(channel.beta);
      term = {dy * activate_exactly(stage.function, stage.leak, u, true).value,
              fabs(dy) * (4 * steepest(stage) + 16) * math * size};
    } else {
      term = times_derivative(channel, at, {dy});
      if (with_x) term = {term.value * centred, term.tolerance * fabs(centred)};
    }
    sum += term.value;
    slack += 4 * term.tolerance + 512 * math * fabs(term.value);  // An f32 sum may take 256 terms.
  }
  return {sum, slack + (of_factor ? problem.storage(sum) : smallest(DType::kF32))};
}

// Any of kExcitedSums' results.
TWINFUSE_PORTABLE Expected excited_sum(const Problem& problem, Port port, std::int64_t c) {
  const Geometry& g = problem.op.shape;
  const auto total = [&](int first, double scale) {
    double sum = 0, size = 0;
    for (std::int64_t n = 0; n < g.n; ++n) {
      const auto product = [&](int j) {
        return problem.input(Port::kProducts, (n * kPlaneSumCount + first + j) * g.c + c);
      };
      const double own = problem.input(Port::kFactor, n * g.c + c) * product(0),
                   pooled =
                       problem.input(Port::kZ, n * g.c + c) / static_cast<double>(g.h * g.w) * product(2);
      sum += own + pooled;
      size += fabs(own) + fabs(pooled);
    }
    return Expected{sum * scale, 16 * problem.math_unit() * size * fabs(scale) + smallest(DType::kF32)};
  };
  const Expected dbeta = total(0, 1), dgamma = total(1, problem.input(Port::kInvStd, c));
  if (port == Port::kDBeta) return dbeta;
  return port == Port::kDGamma ? dgamma : gradient_coefficient(problem, port, c, dbeta, dgamma);
}

}  // namespace twinfuse::core
