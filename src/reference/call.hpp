#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "ops/ports.hpp"

namespace twinfuse::reference {

template <class T>
using Scratch = std::unique_ptr<T[]>;

// Uninitialized.
template <class T>
Scratch<T> make_scratch(std::int64_t count) {
  return std::make_unique_for_overwrite<T[]>(count);
}

// Rounds each value to the nearest one that `dtype` holds.
template <class T>
void round_values(T* values, std::int64_t count, DType dtype);

// One run of an op, with every floating port as an array of T, which is float or double.
// A dense port of T is used in place. Any other gets a copy, which write_back rounds and stores.
template <class T>
class Call {
 public:
  Call(const core::Op& op, const core::Args& args);

  const core::Op& op() const { return op_; }
  // Null for a port that the op does not have.
  T* operator[](core::Port port) const { return values_[static_cast<int>(port)]; }
  std::uint8_t* bytes(core::Port port) const { return args_.as<std::uint8_t>(port); }

  void write_back() const;

 private:
  struct WideCopy {
    core::PortInfo info;
    Scratch<T> values;
  };

  core::Op op_;
  core::Args args_;
  std::array<T*, core::kPortCount> values_ = {};
  std::vector<WideCopy> copies_;
};

}  // namespace twinfuse::reference
