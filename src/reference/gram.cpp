// A batch norm after a 1x1 convolution, from products of its input. The small matrices are always in f64.
#include <cmath>

#include "base/numeric.hpp"
#include "reference/gemm.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using Values = std::vector<double>;

template <class T>
Values input_means(const Call<T>& call) {
  Values mu(call[kSums], call[kSums] + call.op().shape.c);
  for (double& value : mu) value /= static_cast<double>(call.op().shape.rows());
  return mu;
}

template <class T>
double scale_of(const Call<T>& call, std::int64_t k) {
  return double{call[kGamma][k]} * call[kInvStd][k];
}

// b, the factor of the convolution's centred output in the batch norm's gradient.
template <class T>
double slope_of(const Call<T>& call, std::int64_t k) {
  return -scale_of(call, k) * call[kInvStd][k] * call[kDGamma][k] /
         static_cast<double>(call.op().shape.rows());
}

}  // namespace

template <class T>
void products(const Call<T>& call) {
  constexpr std::int64_t kRun = 1024;
  const core::Geometry& g = call.op().shape;
  const T *x = call[kX], *dy = call.op().gram ? x : call[kDy];
  const auto gradient = [dy, factor = call[kFactor], image = g.h * g.w * g.k](std::int64_t i) {
    return double{dy[i]} * (factor != nullptr ? factor[i / image] : 1);
  };
  Values total(g.k * g.c);
  for (std::int64_t first = 0; first < g.rows(); first += kRun) {
    const std::int64_t rows = std::min(kRun, g.rows() - first);
    Values left(rows * g.k);
    for (std::int64_t i = 0; i < rows * g.k; ++i) left[i] = gradient(first * g.k + i);
    const Values right(x + first * g.c, x + (first + rows) * g.c);
    add_transposed_product<double>({left.data(), rows, g.k, g.k}, {right.data(), rows, g.c, g.c},
                                   {total.data(), g.k, g.c, g.c});
  }
  std::ranges::copy(total, call[kProducts]);
  std::ranges::copy(sum_by_channel(g.output(), [=](std::int64_t i, std::int64_t) { return gradient(i); }),
                    call[kSums]);
}

template <class T>
void gram_moments(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const auto rows = static_cast<double>(g.rows());
  const Values mu = input_means(call), w(call[kW], call[kW] + g.k * g.c);
  Values covariance(g.c * g.c), w_cov(g.k * g.c);
  for (std::int64_t i = 0; i < g.c * g.c; ++i)
    covariance[i] = call[kProducts][i] / rows - mu[i / g.c] * mu[i % g.c];
  multiply<double>({w.data(), g.k, g.c, g.c}, {covariance.data(), g.c, g.c, g.c},
                   {w_cov.data(), g.k, g.c, g.c});
  std::ranges::copy(w_cov, call[kWCov]);
  for (std::int64_t k = 0; k < g.k; ++k) {
    double mean = 0, variance = 0, shift = 0;
    for (std::int64_t c = 0; c < g.c; ++c) {
      mean += w[k * g.c + c] * mu[c];
      variance += w[k * g.c + c] * w_cov[k * g.c + c];
      shift += w[k * g.c + c] * call[kPivot][c];
    }
    call[kMoment1][k] = static_cast<T>(mean);
    call[kMoment2][k] = static_cast<T>(rows * core::relu(variance));
    call[kShift][k] = static_cast<T>(shift);
  }
}

template <class T>
void gram_weights(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const Values mu = input_means(call);
  Values centred(g.c);
  for (std::int64_t k = 0; k < g.k; ++k) {
    const T* const w = call[kW] + k * g.c;
    double sum = 0;
    for (std::int64_t c = 0; c < g.c; ++c) {
      centred[c] = call[kProducts][k * g.c + c] - call[kDBeta][k] * mu[c];
      sum += centred[c] * w[c];
    }
    call[kDGamma][k] = static_cast<T>(sum * call[kInvStd][k]);
    const double scale = scale_of(call, k), slope = slope_of(call, k) * static_cast<double>(g.rows());
    for (std::int64_t c = 0; c < g.c; ++c) {
      call[kDw][k * g.c + c] = static_cast<T>(scale * centred[c] + slope * call[kWCov][k * g.c + c]);
      call[kScaledW][k * g.c + c] = static_cast<T>(scale * w[c]);
    }
  }
}

template <class T>
void gram_correction(const Call<T>& call) {
  const core::Op& op = call.op();
  const core::Geometry& g = op.shape;
  const Values mu = input_means(call), w(call[kW], call[kW] + g.k * g.c);
  Values sloped(g.k * g.c), q(g.c * g.c), sizes(g.c), biases(g.c);
  for (std::int64_t i = 0; i < g.k * g.c; ++i) {
    sloped[i] = slope_of(call, i / g.c) * w[i];
    sizes[i % g.c] += std::abs(sloped[i]);
    biases[i % g.c] -= double{call[kDBeta][i / g.c]} * call[kScaledW][i] / static_cast<double>(g.rows());
  }
  add_transposed_product<double>({sloped.data(), g.k, g.c, g.c}, {w.data(), g.k, g.c, g.c},
                                 {q.data(), g.c, g.c, g.c});
  for (std::int64_t c = 0; c < g.c; ++c) {
    const double scale = core::round_to(
        op.stat_dtype(), sizes[c] / std::sqrt(static_cast<double>(g.k)) + core::smallest(DType::kF32));
    // The bias is made for the correction as stored, so that the input's mean cancels.
    for (std::int64_t j = 0; j < g.c; ++j) {
      const double stored = core::round_to(op.dtype, q[c * g.c + j] / scale);
      call[kCorrection][c * g.c + j] = static_cast<T>(stored);
      biases[c] -= scale * stored * mu[j];
    }
    call[kScale][c] = static_cast<T>(scale);
    call[kBias][c] = static_cast<T>(biases[c]);
  }
}

TWINFUSE_INSTANTIATE(products);
TWINFUSE_INSTANTIATE(gram_moments);
TWINFUSE_INSTANTIATE(gram_weights);
TWINFUSE_INSTANTIATE(gram_correction);

}  // namespace twinfuse::reference
