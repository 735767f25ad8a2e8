#include <functional>

#include "base/numeric.hpp"
#include "reference/activation.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {

using enum core::Port;

namespace {

// Where the factor of element i, in channel c, is.
std::function<std::int64_t(std::int64_t, std::int64_t)> factor_places(const core::Op& op,
                                                                      const core::Geometry& shape) {
  return [factor = op.factor(), image = shape.h * shape.w * shape.c, channels = shape.c](std::int64_t i,
                                                                                         std::int64_t c) {
    if (factor == core::Factor::kElement) return i;
    if (factor == core::Factor::kChannel) return c;
    return factor == core::Factor::kImage ? i / image : i / image * channels + c;
  };
}

template <class T>
void apply_activation(const core::ActivationStage& stage, std::int64_t count, T* values) {
  if (stage.function == Activation::kRelu) {
    for_each_index(count, [=](std::int64_t i) { values[i] = core::relu(values[i]); });
  } else if (stage.present()) {
    for_each_index(count,
                   [=](std::int64_t i) { values[i] = static_cast<T>(curve_at(stage, values[i]).value); });
  }
}

}  // namespace

template <class T>
void add(const Call<T>& call) {
  const core::Geometry& shape = call.op().shape;
  for_each_index(shape.rows() * shape.c,
                 [x = call[kX], y = call[kY], alpha = static_cast<T>(call.op().epilogue.alpha)](
                     std::int64_t i) { y[i] += alpha * x[i]; });
}

template <class T>
void fill(const Call<T>& call) {
  std::fill_n(call[kY], call.op().shape.rows() * call.op().shape.c, static_cast<T>(call.op().epilogue.alpha));
}

template <class T>
const T* activated_input(const Call<T>& call, Scratch<T>& storage) {
  const core::Op& op = call.op();
  const T *x = call[kX], *scale = call[kScale], *bias = call[kBias];
  if (!op.prologue.affine) return x;
  const std::int64_t count = op.shape.rows() * op.shape.c;
  storage = make_scratch<T>(count);
  T* const input = storage.get();
  for_each_element(op.shape, [=](std::int64_t i, std::int64_t c) { input[i] = x[i] * scale[c] + bias[c]; });
  apply_activation(op.prologue.activation, count, input);
  round_values(input, count, op.dtype);
  return input;
}

template <class T>
void apply_epilogue(const Call<T>& call, const core::Geometry& shape, const T* values, const T* scale,
                    const T* bias) {
  const core::Op& op = call.op();
  const T *z = call[kZ], *z_scale = call[kZScale], *z_bias = call[kZBias], *factor = call[kFactor];
  const auto alpha = static_cast<T>(op.epilogue.alpha), z_alpha = static_cast<T>(op.epilogue.residual_alpha);
  const core::ActivationStage* const first = op.epilogue.activates_first ? &op.epilogue.activation : nullptr;
  const auto place = factor_places(op, shape);
  T* const y = call[kY];
  for_each_element(shape, [=, &place](std::int64_t i, std::int64_t c) {
    const T residual = z == nullptr ? 0 : z_scale != nullptr ? z[i] * z_scale[c] + z_bias[c] : z_alpha * z[i];
    T own = (scale != nullptr ? scale[c] : alpha) * values[i] + (bias != nullptr ? bias[c] : 0);
    if (first != nullptr) own = static_cast<T>(curve_at(*first, own).value);
    y[i] = (factor != nullptr ? own * factor[place(i, c)] : own) + residual;
  });
  if (call[kU] != nullptr) std::copy_n(y, shape.rows() * shape.c, call[kU]);
  if (first == nullptr) apply_activation(op.epilogue.activation, shape.rows() * shape.c, y);
}

template <class T>
void apply_factor(const Call<T>& call, const T* gradient, T* product) {
  const core::Op& op = call.op();
  const auto place = factor_places(op, op.shape);
  for_each_element(op.shape, [=, factor = call[kFactor], &place](std::int64_t i, std::int64_t c) {
    product[i] = gradient[i] * factor[place(i, c)];
  });
  round_values(product, op.shape.rows() * op.shape.c, op.dtype);
}

template <class T>
void factor_grad(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  Scratch<T> storage;
  const T *x = activated_input(call, storage), *dy = call[kDy];
  const auto place = factor_places(call.op(), g);
  const std::int64_t count = g.rows() * g.c;
  std::vector<double> sums(place(count - 1, g.c - 1) + 1);
  for (std::int64_t i = 0; i < count; ++i) sums[place(i, i % g.c)] += double{dy[i]} * x[i];
  std::ranges::copy(sums, call[kDFactor]);
}

template <class T>
void add_bias(const Call<T>& call) {
  const core::Op& op = call.op();
  apply_epilogue<T>(call, op.shape, call[kX], nullptr, call[kBeta]);
  if (!op.has_mask()) return;
  round_values(call[kY], op.shape.rows() * op.shape.c, op.dtype);
  activation_mask(call);
}

template <class T>
void bias_grad(const Call<T>& call) {
  const auto term = [dy = call[kDy]](std::int64_t i, std::int64_t) { return double{dy[i]}; };
  std::ranges::copy(sum_by_channel(call.op().shape, term), call[kDBeta]);
}

template void apply_epilogue(const Call<float>&, const core::Geometry&, const float*, const float*,
                             const float*);
template void apply_epilogue(const Call<double>&, const core::Geometry&, const double*, const double*,
                             const double*);
template void apply_factor(const Call<float>&, const float*, float*);
template void apply_factor(const Call<double>&, const double*, double*);
template const float* activated_input(const Call<float>&, Scratch<float>&);
template const double* activated_input(const Call<double>&, Scratch<double>&);
TWINFUSE_INSTANTIATE(add);
TWINFUSE_INSTANTIATE(fill);
TWINFUSE_INSTANTIATE(factor_grad);
TWINFUSE_INSTANTIATE(add_bias);
TWINFUSE_INSTANTIATE(bias_grad);

}  // namespace twinfuse::reference
