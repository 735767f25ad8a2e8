// Reading, writing and rounding values whose type is known only at run time.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/portable.hpp"
#include "twinfuse/tensor.hpp"

namespace twinfuse::core {

template <class To, class From>
TWINFUSE_PORTABLE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TWINFUSE_PORTABLE float from_f16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t rest = half & 0x7fffU;
  if (rest >= 0x7c00U) return bits_as<float>(sign | 0x7f800000U | (rest << 13));
  if (rest >= 0x0400U) return bits_as<float>(sign | ((rest << 13) + (112U << 23)));
  return bits_as<float>(sign | bits_as<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

// Rounds to nearest, ties to even.
TWINFUSE_PORTABLE std::uint16_t to_f16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t rest = bits & 0x7fffffffU;
  std::uint32_t half = 0;
  if (rest > 0x7f800000U) {
    half = 0x7e00U;
  } else if (rest >= 0x477ff000U) {
    half = 0x7c00U;
  } else if (rest >= 0x38800000U) {
    half = (rest - (112U << 23) + 0xfffU + ((rest >> 13) & 1U)) >> 13;
  } else {
    half = static_cast<std::uint32_t>(rintf(bits_as<float>(rest) * 0x1p24F));
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | half);
}

TWINFUSE_PORTABLE float from_bf16(std::uint16_t half) {
  return bits_as<float>(static_cast<std::uint32_t>(half) << 16);
}

TWINFUSE_PORTABLE std::uint16_t to_bf16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0U;
  return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

TWINFUSE_PORTABLE double load(const void* data, DType dtype, std::int64_t i) {
  switch (dtype) {
    case DType::kF16:
      return from_f16(static_cast<const std::uint16_t*>(data)[i]);
    case DType::kBF16:
      return from_bf16(static_cast<const std::uint16_t*>(data)[i]);
    case DType::kF32:
      return static_cast<const float*>(data)[i];
    case DType::kF64:
      return static_cast<const double*>(data)[i];
    case DType::kU8:
      return static_cast<const std::uint8_t*>(data)[i];
    case DType::kI32:
      return static_cast<const std::int32_t*>(data)[i];
    default:
      return static_cast<double>(static_cast<const std::int64_t*>(data)[i]);
  }
}

// `dtype` is a floating type or u8.
TWINFUSE_PORTABLE void store(void* data, DType dtype, std::int64_t i, double value) {
  switch (dtype) {
    case DType::kF16:
      static_cast<std::uint16_t*>(data)[i] = to_f16(static_cast<float>(value));
      break;
    case DType::kBF16:
      static_cast<std::uint16_t*>(data)[i] = to_bf16(static_cast<float>(value));
      break;
    case DType::kF32:
      static_cast<float*>(data)[i] = static_cast<float>(value);
      break;
    case DType::kF64:
      static_cast<double*>(data)[i] = value;
      break;
    default:
      static_cast<std::uint8_t*>(data)[i] = static_cast<std::uint8_t>(value);
  }
}

TWINFUSE_PORTABLE double round_to(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::kF16) return from_f16(to_f16(single));
  if (dtype == DType::kBF16) return from_bf16(to_bf16(single));
  return dtype == DType::kF32 ? single : value;
}

TWINFUSE_PORTABLE bool is_16_bit(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }

TWINFUSE_PORTABLE bool is_floating(DType dtype) {
  return is_16_bit(dtype) || dtype == DType::kF32 || dtype == DType::kF64;
}

// The largest relative error of one rounding.
TWINFUSE_PORTABLE double unit_roundoff(DType dtype) {
  if (dtype == DType::kF16) return 0x1p-11;
  if (dtype == DType::kBF16) return 0x1p-8;
  return dtype == DType::kF32 ? 0x1p-24 : 0x1p-53;
}

// Below this a value may be lost: f16's smallest subnormal, or a safe distance above f32's flush to zero.
TWINFUSE_PORTABLE double smallest(DType dtype) { return dtype == DType::kF16 ? 0x1p-24 : 0x1p-100; }

TWINFUSE_PORTABLE double largest(DType dtype) {
  if (dtype == DType::kF16) return 65504;
  return dtype == DType::kF64 ? 1.7e308 : 3.38e38;
}

TWINFUSE_PORTABLE bool is_finite(double value) { return fabs(value) <= 1.7976931348623157e308; }

// Keeps a NaN, as PyTorch does.
template <class T>
TWINFUSE_PORTABLE T relu(T value) {
  return value <= 0 ? T{0} : value;
}

// SplitMix64's output function: random bits from a counter, the same on every machine.
TWINFUSE_PORTABLE std::uint64_t mix(std::uint64_t value) {
  value += 0x9e3779b97f4a7c15ULL;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31);
}

// In [0, 1).
TWINFUSE_PORTABLE double uniform(std::uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

// Close to a standard normal: a sum of four uniform values.
TWINFUSE_PORTABLE double bell(std::uint64_t bits) {
  const std::uint64_t sum =
      (bits & 0xffffU) + ((bits >> 16) & 0xffffU) + ((bits >> 32) & 0xffffU) + (bits >> 48);
  return (static_cast<double>(sum) / 65535 - 2) * 1.7320508075688772;
}

}  // namespace twinfuse::core
