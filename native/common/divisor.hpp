#pragma once

#include <bit>
#include <cstdint>

#include "base/portable.hpp"

namespace twinfuse::native {

inline int ceil_div(std::int64_t count, std::int64_t size) {
  return static_cast<int>((count + size - 1) / size);
}

// Divides numbers below 2^31 with one multiplication, where a GPU's division takes twenty instructions.
class Divisor {
 public:
  Divisor() : Divisor(1) {}
  explicit Divisor(std::int64_t divisor)
      : value_(divisor > 0 ? static_cast<unsigned>(divisor) : 1),
        shift_(std::bit_width(value_ - 1)),
        factor_(((std::uint64_t{1} << (31 + shift_)) + value_ - 1) / value_) {}

  TWINFUSE_PORTABLE unsigned value() const { return value_; }
  TWINFUSE_PORTABLE unsigned quotient(unsigned n) const {
    return static_cast<unsigned>(std::uint64_t{n << 1U} * factor_ >> 32U) >> shift_;
  }
  // Leaves the quotient in n.
  TWINFUSE_PORTABLE unsigned take_remainder(unsigned& n) const {
    const unsigned whole = n;
    n = quotient(n);
    return whole - n * value_;
  }

 private:
  unsigned value_, shift_, factor_;
};

}  // namespace twinfuse::native
