// The general stages on a few values at once: any activation, and a factor. A kernel has a second, quicker
// form without them.
#pragma once

#include "native/common/sweep.cuh"

namespace twinfuse::native {

// Calls body(function) with a constant, so that one uniform branch stands outside the body's loop.
template <int kFirst = 0, class Body>
__device__ __forceinline__ void with_activation(Activation function, const Body& body) {
  if (kFirst + 1 == core::kActivationCount || function == static_cast<Activation>(kFirst)) {
    body(std::integral_constant<Activation, static_cast<Activation>(kFirst)>{});
  } else if constexpr (kFirst + 1 < core::kActivationCount) {
    with_activation<kFirst + 1>(function, body);
  }
}

template <int kCount>
__device__ __forceinline__ void activate_all(const core::ActivationStage& stage, float (&values)[kCount]) {
  const auto leak = static_cast<float>(stage.leak);
  with_activation(stage.function, [&](auto function) {
#pragma unroll
    for (float& value : values) value = core::activate(decltype(function)::value, leak, value, true).value;
  });
}

// x after a prologue's scale, bias and activation.
template <class P>
__device__ __forceinline__ P normalized(const P& x, const Pack<float, P::kSize>& scale,
                                        const Pack<float, P::kSize>& bias,
                                        const core::ActivationStage& stage) {
  float values[P::kSize];
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) values[i] = fmaf(x[i], scale[i], bias[i]);
  activate_all(stage, values);
  return P::of(values);
}

// Multiplies each gradient by the derivative at `u`. With a mask, bit i of that says whether u[i] is inside.
template <int kCount>
__device__ __forceinline__ void chain_all(const core::ActivationStage& stage, const float (&u)[kCount],
                                          unsigned mask, float (&gradients)[kCount]) {
  const auto leak = static_cast<float>(stage.leak);
  const bool masked = stage.has_mask();
  with_activation(stage.function, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool inside =
          masked ? (mask >> i & 1U) != 0 : core::kinks_of(decltype(function)::value, 0).inside(u[i]);
      gradients[i] = core::chain(
          gradients[i], core::activate(decltype(function)::value, leak, u[i], inside).derivative, inside);
    }
  });
}

// The factors of one thread of a Sweep. They are 1 if the op has none.
template <class P>
class Factors {
 public:
  __device__ Factors(const Sweep& sweep, const Launch& launch)
      : sweep_(sweep), kind_(launch.op.factor()), data_(launch.args[Port::kFactor]) {}

  // Two loads into one register would wait for each other, even if only one of them runs.
  struct Loaded {
    P each;
    typename P::Scalar all;
  };

  // Without a factor for each channel, `each` comes from `spare`, unless that is null.
  __device__ __forceinline__ Loaded load(unsigned row, const void* spare = nullptr) const {
    const bool per_channel = has_each();
    const unsigned image = sweep_.pixels.quotient(row);
    const void* const from = per_channel ? data_ : spare;
    Loaded loaded{};
    if (from != nullptr)
      loaded.each = P::load(from, sweep_.at<P>(kind_ == core::Factor::kImageChannel ? image : row));
    if (kind_ == core::Factor::kImage) loaded.all = static_cast<const typename P::Scalar*>(data_)[image];
    return loaded;
  }

  __device__ bool has_each() const {
    return kind_ == core::Factor::kElement || kind_ == core::Factor::kImageChannel;
  }

  __device__ __forceinline__ void multiply(const Loaded& loaded, float (&values)[P::kSize]) const {
    if (kind_ == core::Factor::kChannel) {
      const auto own = Pack<float, P::kSize>::load(data_, sweep_.pack());
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) values[i] *= own[i];
    } else if (kind_ == core::Factor::kImage) {
#pragma unroll
      for (float& value : values) value *= static_cast<float>(loaded.all);
    } else if (kind_ != core::Factor::kNone) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) values[i] *= loaded.each[i];
    }
  }

 private:
  const Sweep& sweep_;
  core::Factor kind_;
  const void* data_;
};

// Rounds the values as storing them does.
template <class P>
__device__ __forceinline__ P round_all(float (&values)[P::kSize]) {
  const P pack = P::of(values);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) values[i] = pack[i];
  return pack;
}

}  // namespace twinfuse::native
