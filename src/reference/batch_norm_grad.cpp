// Batch norm's backward ops.
#include "base/numeric.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;

// See Prologue::excited.
template <class T>
void write_excited(const Call<T>& call, T* sum) {
  const core::Geometry& g = call.op().shape;
  const std::int64_t pixels = g.h * g.w, image = pixels * g.c;
  const T *dy = call[kDy], *factor = call[kFactor];
  std::vector<T> shares(call[kZ], call[kZ] + g.n * g.c);
  for (T& share : shares) share /= static_cast<T>(pixels);
  round_values(shares.data(), g.n * g.c, call.op().dtype);
  for_each_element(g, [&](std::int64_t i, std::int64_t c) { sum[i] = dy[i] * factor[i / image * g.c + c]; });
  round_values(sum, g.n * image, call.op().dtype);
  for_each_element(g, [&](std::int64_t i, std::int64_t c) { sum[i] += shares[i / image * g.c + c]; });
  round_values(sum, g.n * image, call.op().dtype);
}

// The gradient after the prologue. Unless that is dy or dz, it is in `spare`.
template <class T>
const T* gated_gradient(const Call<T>& call, T* spare) {
  const core::Op& op = call.op();
  const T* dy = call[kDy];
  if (op.prologue.unpool) {
    unpool(call, spare);
    round_values(spare, op.shape.rows() * op.shape.c, op.dtype);
    dy = spare;
  }
  if (op.prologue.excited) {
    write_excited(call, spare);
    dy = spare;
  }
  if (op.prologue.fork || op.gate() != core::Gate::kNone) {
    T* const gated = op.prologue.fork ? call[kDz] : spare;
    apply_gate(call, dy, gated);
    dy = gated;
  }
  if (op.factor() == core::Factor::kNone) return dy;
  apply_factor(call, dy, spare);
  return spare;
}

}  // namespace

template <class T>
void write_bn_sums(const Call<T>& call, const T* gated) {
  const core::Op& op = call.op();
  const T *x = call[kX], *mean = call[kMean];
  const std::vector<double> dbeta =
      sum_by_channel(op.shape, [=](std::int64_t i, std::int64_t) { return double{gated[i]}; });
  const std::vector<double> products = sum_by_channel(
      op.shape, [=](std::int64_t i, std::int64_t c) { return gated[i] * (double{x[i]} - mean[c]); });
  finish_bn_sums(call, dbeta, products);
}

template <class T>
void finish_bn_sums(const Call<T>& call, const std::vector<double>& dbeta,
                    const std::vector<double>& products) {
  const core::Op& op = call.op();
  const T* const mean = call[kMean];
  const auto count = static_cast<double>(op.shape.rows());
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    const double invstd = call[kInvStd][c], dgamma = products[c] * invstd;
    call[kDGamma][c] = static_cast<T>(dgamma);
    call[kDBeta][c] = static_cast<T>(dbeta[c]);
    if (call[kCoefDy] == nullptr) continue;
    const double coef_dy = call[kGamma][c] * invstd;
    // Rounded first, as fold rounds the scale.
    const double coef_x = core::round_to(op.stat_dtype(), -coef_dy * invstd * dgamma / count);
    call[kCoefDy][c] = static_cast<T>(coef_dy);
    call[kCoefX][c] = static_cast<T>(coef_x);
    call[kCoefBias][c] = static_cast<T>(-coef_dy * dbeta[c] / count - coef_x * mean[c]);
  }
}

template <class T>
void tail_grad(const Call<T>& call) {
  const core::Op& op = call.op();
  T* const dx = call[kDx];
  const T *g = gated_gradient(call, dx), *gamma = call[kGamma], *invstd = call[kInvStd];
  if (op.mode != Mode::kTrain) {
    for_each_element(op.shape, [=](std::int64_t i, std::int64_t c) { dx[i] = gamma[c] * invstd[c] * g[i]; });
    return;
  }
  write_bn_sums(call, g);
  const T *x = call[kX], *mean = call[kMean], *dgamma = call[kDGamma], *dbeta = call[kDBeta];
  const T per_row = 1 / static_cast<T>(op.shape.rows());
  for_each_element(op.shape, [=](std::int64_t i, std::int64_t c) {
    const T xhat = (x[i] - mean[c]) * invstd[c];
    dx[i] = gamma[c] * invstd[c] * (g[i] - (dbeta[c] + xhat * dgamma[c]) * per_row);
  });
}

template <class T>
void bn_sums(const Call<T>& call) {
  const core::Op& op = call.op();
  const bool needs_spare = op.prologue != core::Prologue{};
  const Scratch<T> spare = make_scratch<T>(needs_spare ? op.shape.rows() * op.shape.c : 0);
  write_bn_sums(call, gated_gradient(call, spare.get()));
}

template <class T>
void bn_apply(const Call<T>& call) {
  T* const dx = call[kDx];  // An op that adds to it has no prologue.
  const T *dy = gated_gradient(call, dx), *x = call[kX];
  const T *coef_dy = call[kCoefDy], *coef_x = call[kCoefX], *coef_bias = call[kCoefBias];
  const bool adds = call.op().epilogue.accumulate;
  // The two terms that cancel under a large mean are added first.
  for_each_element(call.op().shape, [=](std::int64_t i, std::int64_t c) {
    dx[i] = coef_dy[c] * dy[i] + (coef_x[c] * x[i] + coef_bias[c]) + (adds ? dx[i] : 0);
  });
}

template void write_bn_sums(const Call<float>&, const float*);
template void write_bn_sums(const Call<double>&, const double*);
template void finish_bn_sums(const Call<float>&, const std::vector<double>&, const std::vector<double>&);
template void finish_bn_sums(const Call<double>&, const std::vector<double>&, const std::vector<double>&);
TWINFUSE_INSTANTIATE(tail_grad);
TWINFUSE_INSTANTIATE(bn_sums);
TWINFUSE_INSTANTIATE(bn_apply);

}  // namespace twinfuse::reference
