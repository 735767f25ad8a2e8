#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {

using enum core::Port;

template <class T>
void add(const Call<T>& call) {
  const core::Geometry& shape = call.op().shape;
  for_each_index(shape.rows() * shape.c, [x = call[kX], y = call[kY]](std::int64_t i) { y[i] += x[i]; });
}

template <class T>
void add_bias(const Call<T>& call) {
  const T *x = call[kX], *beta = call[kBeta];
  T* const y = call[kY];
  for_each_element(call.op().shape, [=](std::int64_t i, std::int64_t c) { y[i] = x[i] + beta[c]; });
}

template <class T>
void bias_grad(const Call<T>& call) {
  const auto term = [dy = call[kDy]](std::int64_t i, std::int64_t) { return double{dy[i]}; };
  std::ranges::copy(sum_by_channel(call.op().shape, term), call[kDBeta]);
}

TWINFUSE_INSTANTIATE(add);
TWINFUSE_INSTANTIATE(add_bias);
TWINFUSE_INSTANTIATE(bias_grad);

}  // namespace twinfuse::reference
