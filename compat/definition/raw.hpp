// Loading a value apart from widening it, so that a loop can have several loads under way.
#pragma once

#include "base/numeric.hpp"

// How far a kernel unrolls the loop that follows. The host's compiler decides for itself.
#ifdef __CUDA_ARCH__
#define TWINFUSE_PRAGMA(text) _Pragma(#text)
#define TWINFUSE_UNROLL(times) TWINFUSE_PRAGMA(unroll times)
#else
#define TWINFUSE_UNROLL(times)
#endif

// For long arithmetic on scalars, which would bloat every kernel that might reach it.
#ifdef __CUDACC__
#define TWINFUSE_OUTLINED __host__ __device__ inline __noinline__
#else
#define TWINFUSE_OUTLINED inline
#endif

namespace twinfuse::core {

// The bits of one element of a floating type or u8.
using Raw = std::uint64_t;

TWINFUSE_PORTABLE Raw load_raw(const void* data, DType dtype, std::uint32_t i) {
  if (is_16_bit(dtype)) return static_cast<const std::uint16_t*>(data)[i];
  if (dtype == DType::kF32) return bits_as<std::uint32_t>(static_cast<const float*>(data)[i]);
  if (dtype == DType::kF64) return bits_as<Raw>(static_cast<const double*>(data)[i]);
  return static_cast<const std::uint8_t*>(data)[i];
}

TWINFUSE_PORTABLE double widen_f16(std::uint16_t half) {
#ifdef __CUDA_ARCH__
  double wide;
  asm("cvt.f64.f16 %0, %1;" : "=d"(wide) : "h"(half));
  return wide;
#else
  return from_f16(half);
#endif
}

TWINFUSE_PORTABLE double widen(Raw raw, DType dtype) {
  if (dtype == DType::kF16) return widen_f16(static_cast<std::uint16_t>(raw));
  if (dtype == DType::kBF16) return from_bf16(static_cast<std::uint16_t>(raw));
  if (dtype == DType::kF32) return bits_as<float>(static_cast<std::uint32_t>(raw));
  return dtype == DType::kF64 ? bits_as<double>(raw) : static_cast<std::uint8_t>(raw);
}

// On a GPU it is good to 12 digits, at a fraction of a division's cost. Not finite if `by` is zero.
TWINFUSE_PORTABLE double quotient(double value, double by) {
#ifdef __CUDA_ARCH__
  double guess;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(by));
  return value * guess * fma(-by, guess, 2.0);
#else
  return value / by;
#endif
}

// As round_to, which has no instruction for f16 to call on.
TWINFUSE_PORTABLE double rounded(DType dtype, double value) {
#ifdef __CUDA_ARCH__
  if (dtype == DType::kF16) {
    std::uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(static_cast<float>(value)));
    return widen_f16(half);
  }
#endif
  return round_to(dtype, value);
}

}  // namespace twinfuse::core
