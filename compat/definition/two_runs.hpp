// The loops that it takes to compare two runs of a whole layer.
#pragma once

#include "compat/definition/tally.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {

// Moves each value by up to `share` of itself, or by the type's smallest step, as other roundings would have.
struct Jitter {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t elements = 0;
  double share = 0;
  std::uint64_t seed = 0;
  bool keeps_flat = false;  // Equal values move alike.

  TWINFUSE_PORTABLE std::int64_t count() const { return elements; }
  TWINFUSE_PORTABLE void apply(std::int64_t i) const {
    const double value = load(data, dtype, i);
    const std::uint64_t key = keeps_flat ? bits_as<std::uint64_t>(value) : static_cast<std::uint64_t>(i);
    const double step =
        dtype == DType::kF16 ? fmax(share * fabs(value), smallest(dtype)) : share * fabs(value);
    if (is_finite(value)) store(data, dtype, i, value + step * (2 * uniform(mix(mix(seed) + key)) - 1));
  }
};

// Our kFinalize gives a constant channel a scale of zero, and so exactly the bias. This adds what is left
// where x * scale and mean * scale only nearly cancel, as in cuDNN's forms: up to `share` of either.
struct LeaveResidue {
  Op op = {};
  Args args = {};
  double share = 0;
  std::uint64_t seed = 0;

  TWINFUSE_PORTABLE std::int64_t count() const { return op.shape.c; }
  TWINFUSE_PORTABLE void apply(std::int64_t c) const {
    const auto at = [&](Port port) { return load(args[port], op.stat_dtype(), c); };
    if (at(Port::kScale) != 0) return;
    const double term = at(Port::kMean) * at(Port::kInvStd) * at(Port::kGamma);
    store(args[Port::kBias], op.stat_dtype(), c,
          at(Port::kBias) + share * term * (2 * uniform(mix(mix(seed) + c)) - 1));
  }
};

// Writes an activation's decisions as Gate::kBits. They are the gate of `op`, or without one the signs of y.
struct TakeDecisions {
  Op op = {};
  Args args = {};
  std::uint8_t* bits = nullptr;
  std::uint8_t* reversed =
      nullptr;  // The same, with the decisions that kernels may take either way reversed.

  TWINFUSE_PORTABLE std::int64_t count() const {
    return mask_bytes(Gate::kBits, op.shape.rows(), op.shape.c);
  }
  TWINFUSE_PORTABLE void apply(std::int64_t byte) const {
    const std::int64_t elements = op.shape.rows() * op.shape.c;
    unsigned passes = 0, doubtful = 0;
    for (int bit = 0; bit < 8 && byte * 8 + bit < elements; ++bit) {
      const Decision decision = at(static_cast<std::uint32_t>(byte * 8 + bit));
      passes |= (decision.passes ? 1U : 0U) << bit;
      doubtful |= (decision.doubtful ? 1U : 0U) << bit;
    }
    bits[byte] = static_cast<std::uint8_t>(passes);
    reversed[byte] = static_cast<std::uint8_t>(passes ^ doubtful);
  }

 private:
  TWINFUSE_PORTABLE Decision at(std::uint32_t i) const {
    if (op.gate() == Gate::kNone)
      return {!(load(args[Port::kY], op.dtype, op.slices.y.place(i, op.shape.c)) <= 0)};
    const auto channels = static_cast<std::uint32_t>(op.shape.c), c = i % channels;
    if (op.has_mask())
      return {mask_passes(args.as<std::uint8_t>(Port::kMask), op.gate(), op.shape.rows(), channels,
                          i / channels, c)};
    const Kinks kinks = op.activation().kinks();
    if (op.gate() == Gate::kInput) return {kinks.inside(load(args[Port::kU], op.dtype, i))};
    const auto value = [&](Port port) { return load(args[port], op.stat_dtype(), c); };
    const double x = widen(load_raw(args[Port::kX], op.dtype,
                                    static_cast<std::uint32_t>(op.slices.x.place(i, channels))),
                           op.dtype),
                 mean = value(Port::kMean);
    const double scale = value(Port::kGamma) * value(Port::kInvStd), beta = value(Port::kBeta);
    return decide(kinks, (x - mean) * scale + beta, (fabs(x) + fabs(mean)) * fabs(scale) + fabs(beta), op);
  }
};

// One dense tensor against another. Each tolerance is 1, so the tally's worst is the largest difference.
struct Difference {
  const void* values = nullptr;
  const void* expected = nullptr;
  DType dtype = DType::kF32;
  std::int64_t elements = 0;
  const std::uint8_t* gate = nullptr;  // In Gate::kBits. Where it blocks, zero is expected.

  TWINFUSE_PORTABLE void add(std::int64_t element, Tally& tally) const {
    const auto i = static_cast<std::uint32_t>(element);
    const double value = widen(load_raw(values, dtype, i), dtype),
                 other = widen(load_raw(expected, dtype, i), dtype);
    tally.add(i, value, {gate == nullptr || (gate[i / 8] >> i % 8 & 1) != 0 ? other : 0, 1}, dtype);
  }
};

}  // namespace twinfuse::core
