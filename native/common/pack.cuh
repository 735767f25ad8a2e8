// Neighbouring channels of one pixel, moved as one, and the dispatch on their type and number.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "base/numeric.hpp"
#include "gpu/launch.cuh"
#include "native/kernels.hpp"

namespace twinfuse::native {

using core::Port;

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  using Scalar = T;
  static constexpr int kSize = kWidth;
  T values[kWidth];

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
  __device__ void set(int i, float value) { values[i] = static_cast<T>(value); }

  // As whole words: nvcc would copy a struct of halves two bytes at a time.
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

// Of a Pack in a tensor that may be a slice.
template <class P>
__device__ unsigned place_of(const core::Slice& slice, unsigned row, unsigned pack, unsigned packs) {
  return slice.pitch == 0 ? row * packs + pack
                          : row * (slice.pitch / P::kSize) + slice.first / P::kSize + pack;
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
