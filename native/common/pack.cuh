// Neighbouring channels of one pixel, moved as one, and the dispatch on their type and number.
#pragma once

#include "base/numeric.hpp"
#include "native/common/launch.cuh"
#include "native/common/pair.cuh"

namespace twinfuse::native {

using core::Port;

// 16-bit values stay in pairs until they are used. Taking them apart would make each load wait for its data.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  using Scalar = T;
  static constexpr int kSize = kWidth;
  static constexpr bool kPaired = sizeof(T) == 2 && kWidth % 2 == 0;
  std::conditional_t<kPaired, unsigned, T> values[kPaired ? kWidth / 2 : kWidth];

  __device__ float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = widen<T>(values[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return static_cast<float>(values[i]);
    }
  }

  // Of value(0), value(1) and so on, rounded.
  template <class Value>
  __device__ __forceinline__ static Pack of(const Value& value) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWidth; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        const float low = value(i);
        pack.values[i / 2] = narrow<T>(low, value(i + 1));
      } else {
        pack.values[i] = static_cast<T>(value(i));
      }
    }
    return pack;
  }
  __device__ __forceinline__ static Pack of(const float (&all)[kWidth]) {
    return of([&](int i) { return all[i]; });
  }

  __device__ static Pack load(const void* data, unsigned index) {
    Pack pack;
    copy(&pack, static_cast<const Pack*>(data) + index);
    return pack;
  }
  __device__ void store(void* data, unsigned index) const { copy(static_cast<Pack*>(data) + index, this); }

 private:
  __device__ static void copy(Pack* to, const Pack* from) {
    if constexpr (sizeof(Pack) >= 16) {
#pragma unroll
      for (unsigned i = 0; i < sizeof(Pack) / 16; ++i) {
        reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
      }
    } else if constexpr (sizeof(Pack) == 8) {
      *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(from);
    } else {
      *to = *from;
    }
  }
};

inline constexpr int kPairs = kVector / 2;
using Pairs = Pack<unsigned, kPairs>;

using Quad = Pack<float, 4>;

template <int kWidth>
__device__ __forceinline__ void operator+=(Pack<float, kWidth>& total, const Pack<float, kWidth>& more) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) total.values[i] += more[i];
}

// Of a Pack in a tensor that may be a slice.
template <class P>
__device__ unsigned place_of(const core::Slice& slice, unsigned row, unsigned pack, unsigned packs) {
  const auto pitch = static_cast<unsigned>(slice.pitch), first = static_cast<unsigned>(slice.first);
  return row * (pitch == 0 ? packs : pitch / P::kSize) + first / P::kSize + pack;
}

// Calls `body` with a value of the Pack type that suits the op.
template <class Body>
void with_pack(const core::Op& op, const Body& body) {
  const auto with_width = [&](auto scalar) {
    using T = decltype(scalar);
    if (is_vectorized(op)) return body(Pack<T, kVector>{});
    body(Pack<T, 1>{});
  };
  if (op.dtype == DType::kF16) return with_width(__half{});
  if (op.dtype == DType::kBF16) return with_width(__nv_bfloat16{});
  with_width(float{});
}

}  // namespace twinfuse::native
