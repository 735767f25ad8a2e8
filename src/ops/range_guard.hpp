// cuDNN's raw sums and f16 scale serve only while a channel's mean is small beside its spread. The guard
// keeps them finite beyond that, and leaves a note where the host finds it without waiting for the device.
#pragma once

#include "ops/ports.hpp"

namespace twinfuse::core {

// Within its range, a form keeps the output to this share of a standard deviation.
inline constexpr double kErrorInRange = 0x1p-7;

// What a guard found in one channel. It is stored in one piece; all zero means nothing.
struct alignas(8) RangeNote {
  float deviations = 0;  // |mean| * invstd; or, if negative, minus the scale that f16 cannot hold.
  std::uint32_t channel = 0;
};

struct RangeGuard {
  std::uint64_t* note = nullptr;  // A RangeNote, in Device::shared_with_host. Null turns the guard off.
  double most_deviations = 0;
  bool repairs = true;

  // The variance that a finalizing op is to use.
  TWINFUSE_PORTABLE double operator()(const Op& op, std::int64_t c, double mean, double variance,
                                      double gamma) const {
    if (note == nullptr) return variance;
    // Below the first, raw f32 sums hold nothing but rounding. Below the second, the scale or bias leaves
    // f16.
    const double resolved = 0x1p-20 * mean * mean;
    const double root = op.half_scale ? gamma * fmax(fabs(mean), 1.0) * 0x1p-15 : 0,
                 fitting = root * root - op.eps;
    const double known = variance < resolved ? resolved : variance, invstd = 1 / sqrt(known + op.eps);
    const double deviations = fabs(mean) * invstd;
    if (deviations > most_deviations || known < fitting) {
      const auto found =
          static_cast<float>(deviations > most_deviations ? deviations : -fabs(gamma) * invstd);
      *note = bits_as<std::uint64_t>(RangeNote{found, static_cast<std::uint32_t>(c)});
    }
    return !repairs ? variance : known < fitting ? fitting : known;
  }
};

// Applies a guard to the inputs of a kFinalize that takes raw sums.
struct GuardRawSums {
  Op op;
  Args args;
  RangeGuard guard;

  TWINFUSE_PORTABLE std::int64_t count() const { return op.shape.c; }
  TWINFUSE_PORTABLE void apply(std::int64_t c) const {
    const auto rows = static_cast<double>(op.shape.rows());
    float& squares = args.as<float>(Port::kMoment2)[c];
    const double mean = args.as<float>(Port::kMoment1)[c] / rows, variance = squares / rows - mean * mean;
    const double guarded = guard(op, c, mean, variance, args.as<float>(Port::kGamma)[c]);
    if (guarded > variance) squares = static_cast<float>((guarded + mean * mean) * rows);
  }
};

}  // namespace twinfuse::core
