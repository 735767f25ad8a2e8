// The one comparator: every check adds its elements to a Tally.
#pragma once

#include "compat/definition/problem.hpp"

namespace twinfuse::core {

struct Tally {
  static constexpr double kFarOff = 1e30;

  double count = 0;          // Elements that could be judged.
  double ratio_squares = 0;  // Of difference over tolerance.
  double difference_squares = 0;
  double expected_squares = 0;
  double worst_ratio = -1;
  std::uint32_t worst_index = 0;
  double worst_value = 0;
  Expected worst_expected = {};

  // Non-finite on both sides is agreement. On one side it is not, unless the other is near the type's limit.
  TWINFUSE_PORTABLE void add(std::uint32_t index, double value, Expected expected, DType dtype) {
    const double difference = fabs(value - expected.value);
    double ratio = kFarOff;
    if (is_finite(difference + expected.tolerance)) {
      ratio = difference == 0 ? 0 : quotient(difference, expected.tolerance);
      if (!(ratio < kFarOff)) ratio = kFarOff;
      difference_squares += difference * difference;
      expected_squares += expected.value * expected.value;
    } else if (is_finite(value) && is_finite(expected.value)) {
      if (!is_finite(expected.tolerance)) return;
    } else {
      const double finite = is_finite(value) ? value : expected.value;
      if (!is_finite(finite) || fabs(finite) >= largest(dtype) / 2) return;
    }
    count += 1;
    ratio_squares += ratio * ratio;
    consider(ratio, index, value, expected);
  }

  // Of equally bad elements, the first is the worst.
  TWINFUSE_PORTABLE void consider(double ratio, std::uint32_t index, double value, Expected expected) {
    if (ratio < worst_ratio || (ratio == worst_ratio && index >= worst_index)) return;
    worst_ratio = ratio;
    worst_index = index;
    worst_value = value;
    worst_expected = expected;
  }

  TWINFUSE_PORTABLE void merge(const Tally& other) {
    count += other.count;
    ratio_squares += other.ratio_squares;
    difference_squares += other.difference_squares;
    expected_squares += other.expected_squares;
    consider(other.worst_ratio, other.worst_index, other.worst_value, other.worst_expected);
  }

  // How much of its tolerance the comparison used; above 1 it fails. The worst element may use all of it.
  // The norm of the differences may use a third, or more if there are too few elements to average over.
  double share() const {
    if (count == 0) return 0;
    return fmax(worst_ratio, sqrt(ratio_squares / count) / (1.0 / 3 + 3 / sqrt(count)));
  }
  double relative_error() const {
    return difference_squares == 0 ? 0 : sqrt(difference_squares / expected_squares);
  }
};

}  // namespace twinfuse::core
