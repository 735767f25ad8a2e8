// Layer norm, which sums along each row.
#pragma once

#include "compat/definition/gradient.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE Normalized row_normalized(const Problem& problem, std::int64_t row, std::int64_t i) {
  return normalized(problem.input(Port::kX, i), problem.input(Port::kMean, row),
                    problem.input(Port::kInvStd, row));
}

// The terms of one row. Forward sums x - x[row, 0] and its square. Backward sums dy * gamma, and that times
// xhat.
class RowTerms {
 public:
  using Task = Problem;
  struct Fetched {};
  static constexpr int kBatch = 1;

  TWINFUSE_PORTABLE RowTerms(const Problem& problem, std::uint32_t row) : problem_(problem), row_(row) {}

  TWINFUSE_PORTABLE static Fetched fetch(std::uint32_t /*c*/) { return {}; }

  TWINFUSE_PORTABLE void add(std::uint32_t c, Fetched /*nothing*/, ChannelSums& sums) const {
    const std::int64_t i = row_ * problem_.op.shape.c + c;
    if (problem_.op.kind == OpKind::kLayerNorm) {
      const double shifted = problem_.input(Port::kX, i) - problem_.input(Port::kX, i - c);
      sums.slots[ChannelSums::kFirst] += shifted;
      sums.slots[ChannelSums::kSecond] += shifted * shifted;
      return;
    }
    const double g = problem_.input(Port::kDy, i) * problem_.input(Port::kGamma, c);
    const Normalized xhat = row_normalized(problem_, row_, i);
    sums.slots[ChannelSums::kFirst] += g;
    sums.slots[ChannelSums::kSecond] += g * xhat.value;
    sums.slots[ChannelSums::kFirstSize] += fabs(g);
    sums.slots[ChannelSums::kSecondSize] += fabs(g) * xhat.size;
  }

 private:
  const Problem& problem_;
  std::int64_t row_;
};

// i counts rows for mean and invstd, and elements for y.
TWINFUSE_PORTABLE Expected layer_norm_output(const Problem& problem, Port port, std::int64_t i) {
  const std::int64_t channels = problem.op.shape.c, row = port == Port::kY ? i / channels : i;
  const double* slots = problem.row_sums[row].slots;
  const double offset = slots[ChannelSums::kFirst] / static_cast<double>(channels);
  const double mean = problem.input(Port::kX, row * channels) + offset;
  const double variance = relu(slots[ChannelSums::kSecond] / static_cast<double>(channels) - offset * offset);
  const double invstd = 1 / sqrt(variance + problem.op.eps), adding = 64 * problem.math_unit();
  const double moved = adding * sqrt(variance + mean * mean) + smallest(DType::kF32);
  const double relative = adding + moved * (2 * sqrt(variance) + moved) * invstd * invstd / 2;
  if (port == Port::kMean) return {mean, moved};
  if (port == Port::kInvStd) return {invstd, relative * invstd};
  const double scale = problem.input(Port::kGamma, i % channels) * invstd;
  const double centred = problem.input(Port::kX, i) - mean, beta = problem.input(Port::kBeta, i % channels);
  return {centred * scale + beta, problem.storage(centred * scale + beta) + adding * fabs(beta) +
                                      fabs(scale) * (moved + relative * fabs(centred))};
}

TWINFUSE_PORTABLE Expected layer_norm_gradient(const Problem& problem, Port port, std::int64_t i) {
  if (port != Port::kDx) return gradient_sum(problem, port, i);
  const std::int64_t channels = problem.op.shape.c;
  const double* slots = problem.row_sums[i / channels].slots;
  const double g = problem.input(Port::kDy, i) * problem.input(Port::kGamma, i % channels);
  const double invstd = problem.input(Port::kInvStd, i / channels), share = 1 / static_cast<double>(channels);
  const Normalized xhat = row_normalized(problem, i / channels, i);
  const double value =
      invstd * (g - share * (slots[ChannelSums::kFirst] + xhat.value * slots[ChannelSums::kSecond]));
  const double size =
      fabs(g) + share * (slots[ChannelSums::kFirstSize] + fabs(xhat.value) * slots[ChannelSums::kSecondSize] +
                         xhat.size * fabs(slots[ChannelSums::kSecond]));
  return {value, problem.storage(value) + 64 * problem.math_unit() * invstd * size};
}

}  // namespace twinfuse::core
