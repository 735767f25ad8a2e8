#include <cmath>

#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;

// Calls body(row, the index of its first element).
template <class Body>
void for_each_row(const core::Geometry& shape, const Body& body) {
  for_each_range(shape.rows(), divide_up(kTaskElements, shape.c), [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) body(row, row * shape.c);
  });
}

template <class Term>
double row_mean(std::int64_t channels, const Term& term) {
  double sum = 0;
  for (std::int64_t c = 0; c < channels; ++c) sum += term(c);
  return sum / static_cast<double>(channels);
}

}  // namespace

template <class T>
void layer_norm(const Call<T>& call) {
  const core::Op& op = call.op();
  const std::int64_t channels = op.shape.c;
  const T *gamma = call[kGamma], *beta = call[kBeta];
  for_each_row(op.shape, [&](std::int64_t row, std::int64_t first) {
    const T* const x = call[kX] + first;
    const double mean = row_mean(channels, [&](std::int64_t c) { return x[c]; });
    const double variance = row_mean(channels, [&](std::int64_t c) { return (x[c] - mean) * (x[c] - mean); });
    const auto centre = static_cast<T>(mean), invstd = static_cast<T>(1 / std::sqrt(variance + op.eps));
    T* const y = call[kY] + first;
    for (std::int64_t c = 0; c < channels; ++c) y[c] = (x[c] - centre) * invstd * gamma[c] + beta[c];
    if (op.mode != Mode::kTrain) return;
    call[kMean][row] = centre;
    call[kInvStd][row] = invstd;
  });
}

template <class T>
void layer_norm_grad(const Call<T>& call) {
  const core::Geometry& shape = call.op().shape;
  const T *x = call[kX], *dy = call[kDy], *gamma = call[kGamma], *mean = call[kMean], *invstd = call[kInvStd];
  for_each_row(shape, [&](std::int64_t row, std::int64_t first) {
    const auto xhat = [&](std::int64_t c) { return (x[first + c] - mean[row]) * invstd[row]; };
    const auto g = [&](std::int64_t c) { return dy[first + c] * gamma[c]; };
    const auto shift = static_cast<T>(row_mean(shape.c, g));
    const auto slope = static_cast<T>(row_mean(shape.c, [&](std::int64_t c) { return g(c) * xhat(c); }));
    T* const dx = call[kDx] + first;
    for (std::int64_t c = 0; c < shape.c; ++c) dx[c] = invstd[row] * (g(c) - shift - xhat(c) * slope);
  });
  const auto term = [=, channels = shape.c](std::int64_t i, std::int64_t) {
    return double{dy[i]} * (x[i] - mean[i / channels]) * invstd[i / channels];
  };
  std::ranges::copy(sum_by_channel(shape, term), call[kDGamma]);
  bias_grad(call);
}

TWINFUSE_INSTANTIATE(layer_norm);
TWINFUSE_INSTANTIATE(layer_norm_grad);

}  // namespace twinfuse::reference
