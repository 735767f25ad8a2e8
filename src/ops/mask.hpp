// The two packings of a ReLU mask over a [rows, channels] tensor.
#pragma once

#include "ops/op.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE std::int64_t round_up(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step * step;
}

// Bits that belong to no element may hold anything.
TWINFUSE_PORTABLE std::int64_t mask_bytes(Gate gate, std::int64_t rows, std::int64_t channels) {
  if (gate == Gate::kBits) return round_up(rows * channels, 128) / 8;
  return round_up(rows, 32) * round_up(channels, 64) / 8;
}

// Counted from the lowest bit of the first byte. cuDNN does not document its packing; admission verifies it.
TWINFUSE_PORTABLE std::int64_t mask_position(Gate gate, std::int64_t rows, std::int64_t channels,
                                             std::int64_t row, std::int64_t channel) {
  if (gate == Gate::kBits) return row * channels + channel;
  const std::int64_t word = channel / 64 * 2 * round_up(rows, 32) + row / 2 * 4 + channel % 4;
  return word * 32 + row % 2 * 16 + channel % 64 / 4;
}

// In cudnnFusedOps' packing a set bit blocks the gradient.
TWINFUSE_PORTABLE bool mask_passes(const void* mask, Gate gate, std::int64_t rows, std::int64_t channels,
                                   std::int64_t row, std::int64_t channel) {
  const std::int64_t position = mask_position(gate, rows, channels, row, channel);
  const bool set = ((static_cast<const std::uint8_t*>(mask)[position / 8] >> (position % 8)) & 1) != 0;
  return set == (gate == Gate::kBits);
}

}  // namespace twinfuse::core
