// One function for each kind of op, and the steps that fused ops share.
#pragma once

#include <vector>

#include "reference/call.hpp"

// Defines a kernel for both types that it may compute in.
#define TWINFUSE_INSTANTIATE(kernel)        \
  template void kernel(const Call<float>&); \
  template void kernel(const Call<double>&)

namespace twinfuse::reference {

// clang-format off
// convolution.cpp
template <class T> void conv_forward(const Call<T>& call);
template <class T> void weight_grad(const Call<T>& call);
template <class T> void data_grad(const Call<T>& call);

// batch_norm.cpp
template <class T> void stats(const Call<T>& call);
template <class T> void finalize(const Call<T>& call);
template <class T> void tail(const Call<T>& call);
template <class T> void norm(const Call<T>& call);

// gate.cpp
template <class T> void activation_mask(const Call<T>& call);
template <class T> void activation_grad(const Call<T>& call);

// batch_norm_grad.cpp
template <class T> void tail_grad(const Call<T>& call);
template <class T> void bn_sums(const Call<T>& call);
template <class T> void bn_apply(const Call<T>& call);

// excitation.cpp
template <class T> void plane_sums(const Call<T>& call);
template <class T> void excited_sums(const Call<T>& call);
template <class T> void excited_apply(const Call<T>& call);

// pointwise.cpp
template <class T> void add(const Call<T>& call);
template <class T> void add_bias(const Call<T>& call);
template <class T> void bias_grad(const Call<T>& call);
template <class T> void fill(const Call<T>& call);
template <class T> void factor_grad(const Call<T>& call);
// resampling.cpp
template <class T> void resample(const Call<T>& call);
template <class T> void shuffle(const Call<T>& call);

// gram.cpp
template <class T> void products(const Call<T>& call);
template <class T> void gram_moments(const Call<T>& call);
template <class T> void gram_weights(const Call<T>& call);
template <class T> void gram_correction(const Call<T>& call);

// layer_norm.cpp
template <class T> void layer_norm(const Call<T>& call);
template <class T> void layer_norm_grad(const Call<T>& call);

// pooling.cpp
template <class T> void max_pool(const Call<T>& call);
template <class T> void max_pool_grad(const Call<T>& call);
template <class T> void avg_pool(const Call<T>& call);
template <class T> void avg_pool_grad(const Call<T>& call);
// clang-format on

// x, or the prologue's result, which is then kept in `storage`.
template <class T>
const T* activated_input(const Call<T>& call, Scratch<T>& storage);

// The mask of y, the input of `shape`, if the op has one.
template <class T>
void write_mask(const Call<T>& call, const core::Geometry& shape, const T* y);

// y, and u if the op has it, from `values`, the input of `shape`. `values` may be y. A scale or a bias may be
// null.
template <class T>
void apply_epilogue(const Call<T>& call, const core::Geometry& shape, const T* values, const T* scale,
                    const T* bias);

// product = the gradient times the op's factor, rounded. The two may be the same array.
template <class T>
void apply_factor(const Call<T>& call, const T* gradient, T* product);

// Writes the ports moment1 and moment2 for `values`, the input of `shape`.
template <class T>
void write_moments(const Call<T>& call, const core::Geometry& shape, const T* values);

// gated = dy times the derivative of the op's activation, rounded. The two may be the same array.
template <class T>
void apply_gate(const Call<T>& call, const T* dy, T* gated);

// kMaxPoolGrad, into any tensor.
template <class T>
void unpool(const Call<T>& call, T* dx);

// Writes dgamma and dbeta from the gated gradient, and kBnApply's coefficients if the op has those ports.
template <class T>
void write_bn_sums(const Call<T>& call, const T* gated);

// The same from the sums of that gradient, and of its products with x - mean.
template <class T>
void finish_bn_sums(const Call<T>& call, const std::vector<double>& dbeta,
                    const std::vector<double>& products);

}  // namespace twinfuse::reference
