#include "base/numeric.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {

using enum core::Port;

template <class T>
void add(const Call<T>& call) {
  const core::Geometry& shape = call.op().shape;
  for_each_index(shape.rows() * shape.c,
                 [x = call[kX], y = call[kY], alpha = static_cast<T>(call.op().alpha1)](std::int64_t i) {
                   y[i] += alpha * x[i];
                 });
}

template <class T>
const T* activated_input(const Call<T>& call, Scratch<T>& storage) {
  const core::Op& op = call.op();
  const T *x = call[kX], *scale = call[kScale], *bias = call[kBias];
  if (!op.prologue) return x;
  const std::int64_t count = op.shape.rows() * op.shape.c;
  storage = make_scratch<T>(count);
  T* const input = storage.get();
  for_each_element(op.shape,
                   [=](std::int64_t i, std::int64_t c) { input[i] = core::relu(x[i] * scale[c] + bias[c]); });
  round_values(input, count, op.dtype);
  return input;
}

template <class T>
void apply_epilogue(const Call<T>& call, const core::Geometry& shape, const T* values) {
  const core::Op& op = call.op();
  const T *scale = call[kScale], *bias = call[scale != nullptr ? kBias : kBeta], *z = call[kZ];
  const T *z_scale = call[kZScale], *z_bias = call[kZBias];
  const auto alpha1 = static_cast<T>(op.alpha1), alpha2 = static_cast<T>(op.alpha2);
  for_each_element(shape, [=, y = call[kY], relu = op.relu](std::int64_t i, std::int64_t c) {
    const T residual = z == nullptr ? 0 : z_scale != nullptr ? z[i] * z_scale[c] + z_bias[c] : alpha2 * z[i];
    const T sum =
        (scale != nullptr ? scale[c] : alpha1) * values[i] + residual + (bias != nullptr ? bias[c] : 0);
    y[i] = relu && sum <= 0 ? 0 : sum;
  });
}

template <class T>
void add_bias(const Call<T>& call) {
  apply_epilogue(call, call.op().shape, call[kX]);
}

template <class T>
void bias_grad(const Call<T>& call) {
  const auto term = [dy = call[kDy]](std::int64_t i, std::int64_t) { return double{dy[i]}; };
  std::ranges::copy(sum_by_channel(call.op().shape, term), call[kDBeta]);
}

template void apply_epilogue(const Call<float>&, const core::Geometry&, const float*);
template void apply_epilogue(const Call<double>&, const core::Geometry&, const double*);
template const float* activated_input(const Call<float>&, Scratch<float>&);
template const double* activated_input(const Call<double>&, Scratch<double>&);
TWINFUSE_INSTANTIATE(add);
TWINFUSE_INSTANTIATE(add_bias);
TWINFUSE_INSTANTIATE(bias_grad);

}  // namespace twinfuse::reference
