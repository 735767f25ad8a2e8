// 16-bit floating types for the host, which C++20 lacks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "twinfuse/tensor.hpp"

namespace train {

// An IEEE format with a sign, `kFractionBits` of fraction and the rest for the exponent.
template <int kFractionBits>
class Float16 {
 public:
  Float16() = default;

  // Rounds to nearest, ties to even.
  explicit Float16(float value) {
    const float size = std::fabs(value);
    int code = std::isnan(value) ? kInfinity + kOne / 2 : kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(size), kLowestExponent);
      const auto significand = static_cast<int>(std::nearbyint(std::ldexp(size, kFractionBits - exponent)));
      // The significand's leading one, and any carry from rounding, add to the exponent field.
      code = std::min((exponent - kLowestExponent) * kOne + significand, kInfinity);
    }
    bits_ = static_cast<std::uint16_t>(std::signbit(value) ? code | kSign : code);
  }

  explicit operator float() const {
    const int code = bits_ & ~kSign;
    const int above_lowest = std::max(code / kOne - 1, 0);
    float size = std::ldexp(static_cast<float>(code - above_lowest * kOne),
                            kLowestExponent + above_lowest - kFractionBits);
    if (code == kInfinity) size = std::numeric_limits<float>::infinity();
    if (code > kInfinity) size = std::numeric_limits<float>::quiet_NaN();
    return (bits_ & kSign) != 0 ? -size : size;
  }

 private:
  static constexpr int kSign = 0x8000;
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kLowestExponent = 2 - (1 << (14 - kFractionBits));

  std::uint16_t bits_ = 0;
};

using Half = Float16<10>;
using BFloat = Float16<7>;

// Calls `work` with a value of the host's type for f16, bf16 or f32.
template <class Work>
auto with_host_type(twinfuse::DType dtype, const Work& work) {
  if (dtype == twinfuse::DType::kF16) return work(Half{});
  if (dtype == twinfuse::DType::kBF16) return work(BFloat{});
  return work(float{});
}

}  // namespace train
