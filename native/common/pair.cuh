// Two neighbouring 16-bit channels in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace twinfuse::native {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class T>
__device__ Pair<T> as_pair(unsigned bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}

template <class P>
__device__ unsigned as_bits(P pair) {
  return reinterpret_cast<const unsigned&>(pair);
}

template <class T>
__device__ float2 widen(unsigned bits) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(as_pair<T>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  }
}

template <class T>
__device__ unsigned narrow(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return as_bits(__floats2half2_rn(low, high));
  } else {
    return as_bits(__floats2bfloat162_rn(low, high));
  }
}

// After a ReLU, which keeps a NaN. Before compute capability 8.0 it traps.
template <class T>
__device__ unsigned narrow_relu(float low, float high) {
  unsigned bits = 0;
#if __CUDA_ARCH__ < 800
  __trap();
#else
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
#endif
  return bits;
}

// After a ReLU or a ReLU6. Rounding keeps the order of numbers, so the limit can come after it.
template <class T, bool kAtMostSix>
__device__ unsigned narrow_clamped(float low, float high) {
  const unsigned bits = narrow_relu<T>(low, high);
  return kAtMostSix ? as_bits(__hmin2_nan(as_pair<T>(bits), as_pair<T>(narrow<T>(6, 6)))) : bits;
}

}  // namespace twinfuse::native
