#pragma once

#include <zlib.h>

#include <cstdint>

#include "train_demo/step_math.hpp"

namespace train {

// A hash against mistakes, not forgery. Checkpoints store it, so a change here stops them from resuming.
class Fingerprint {
 public:
  explicit Fingerprint(const ImageShape& shape) {
    for (const int size : {shape.height, shape.width, shape.channels}) add(size);
  }

  void add(std::uint64_t number) { value_ = scramble(value_ ^ number); }

  template <class Contiguous>
  void add_all(const Contiguous& values) {
    add(values.size());
    add(crc32_z(0, reinterpret_cast<const Bytef*>(values.data()), values.size() * sizeof(values[0])));
  }

  std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0;
};

}  // namespace train
