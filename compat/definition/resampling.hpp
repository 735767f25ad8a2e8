// The ops that move values between pixels or channels.
#pragma once

#include "compat/definition/pooling.hpp"

namespace twinfuse::core {

// Element i of kResample or kResampleGrad.
TWINFUSE_PORTABLE Expected resampled(const Problem& problem, std::uint32_t i) {
  const Op& op = problem.op;
  const bool forward = op.kind == OpKind::kResample;
  const ResampleAxis down = ResampleAxis::down(op.resampling, op.shape),
                     across = ResampleAxis::across(op.resampling, op.shape);
  const auto channels = static_cast<std::uint32_t>(op.shape.c);
  const Pixel at = pixel_of(i / channels, forward ? down.out : down.in, forward ? across.out : across.in);
  const Range rows = forward ? down.sources(at.h) : down.targets(at.h);
  const Range columns = forward ? across.sources(at.w) : across.targets(at.w);
  const std::int64_t height = forward ? down.in : down.out, width = forward ? across.in : across.out;
  double sum = 0, size = 0, terms = 0;
  for (int row = rows.first; row < rows.end; ++row) {
    for (int column = columns.first; column < columns.end; ++column) {
      const double weight = forward ? down.weight<double>(at.h, row) * across.weight<double>(at.w, column)
                                    : down.weight<double>(row, at.h) * across.weight<double>(column, at.w);
      const std::int64_t other = ((at.n * height + row) * width + column) * channels + i % channels;
      const double term = op.epilogue.alpha * weight * problem.input(forward ? Port::kX : Port::kDy, other);
      sum += term;
      size += fabs(term);
      ++terms;
    }
  }
  return {sum, problem.storage(sum) + (32 + 2 * terms) * problem.math_unit() * size};
}

TWINFUSE_PORTABLE Expected shuffled(const Problem& problem, std::uint32_t i) {
  const Geometry& g = problem.op.shape;
  const std::int64_t c = i % g.c;
  return {problem.input(Port::kX, i - c + c % g.groups * (g.c / g.groups) + c / g.groups)};
}

}  // namespace twinfuse::core
