// The general stages on a few values at once: any activation, and a factor. A kernel has a second, quicker
// form without them.
#pragma once

#include "native/common/sweep.cuh"

namespace twinfuse::native {

inline bool is_general(const core::Op& op) { return op.has_general_stages() || op.has_slices(); }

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
      : sweep_(sweep),
        kind_(launch.op.factor()),
        data_(launch.args[Port::kFactor]),
        image_(static_cast<unsigned>(launch.op.shape.h * launch.op.shape.w) * sweep.packs) {}

  __device__ P load(unsigned index) const {
    if (kind_ == core::Factor::kElement) return P::load(data_, index);
    if (kind_ == core::Factor::kImageChannel)
      return P::load(data_, index / image_ * sweep_.packs + sweep_.pack());
    P all{};
    if (kind_ != core::Factor::kImage) return all;
    const auto one = static_cast<const typename P::Scalar*>(data_)[index / image_];
#pragma unroll
    for (auto& value : all.values) value = one;
    return all;
  }

  __device__ void multiply(const P& loaded, float (&values)[P::kSize]) const {
    if (kind_ == core::Factor::kChannel) {
      const auto own = Pack<float, P::kSize>::load(data_, sweep_.pack());
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) values[i] *= own[i];
    } else if (kind_ != core::Factor::kNone) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) values[i] *= loaded[i];
    }
  }

 private:
  const Sweep& sweep_;
  core::Factor kind_;
  const void* data_;
  unsigned image_;  // Its Packs.
};

// Rounds the values as storing them does.
template <class P>
__device__ __forceinline__ P round_all(float (&values)[P::kSize]) {
  P pack;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    pack.set(i, values[i]);
    values[i] = pack[i];
  }
  return pack;
}

}  // namespace twinfuse::native
