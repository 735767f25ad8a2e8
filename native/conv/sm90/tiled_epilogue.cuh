// What a warpgroup does with a finished tile of a convolution. It works in the accumulators' layout, and
// replaces the addend's tile in shared memory with the result.
#pragma once

#include "native/common/pivoted_sums.cuh"
#include "native/conv/sm90/hopper.cuh"
#include "native/conv/sm90/tiled_conv.hpp"

namespace twinfuse::native {

enum class TileKind { kStatistics, kAffine, kGradient, kGradientSums };

// Factors and constants for two neighbouring columns.
struct alignas(16) ColumnPair {
  float2 scale, bias;
};

template <int kColumns>
struct ColumnTables {
  ColumnPair main[kColumns / 2];   // Forward, the epilogue's; backward, those that recompute the ReLU.
  ColumnPair other[kColumns / 2];  // Forward, the residual's scale; backward, the correction's.
  float2 means[kColumns / 2];      // Backward, the batch norm's.

  __device__ void fill(const TiledConv& conv, int first_column, int i) {
    using enum core::Port;
    const core::Op& op = conv.launch.op;
    const auto value = [&](core::Port port, float absent) {
      const float* values = conv.launch.args.as<float>(port);
      return values != nullptr && first_column + i < conv.columns ? values[first_column + i] : absent;
    };
    const auto set = [&](ColumnPair* table, float scale, float bias) {
      (&table[i / 2].scale.x)[i % 2] = scale;
      (&table[i / 2].bias.x)[i % 2] = bias;
    };
    if (op.kind == core::OpKind::kConvForward) {
      set(main, value(kScale, static_cast<float>(op.alpha1)),
          value(kBias, 0) + value(kBeta, 0) + value(kZBias, 0));
      set(other, value(kZScale, static_cast<float>(op.alpha2)), 0);
      return;
    }
    const bool recomputes = op.gate == core::Gate::kRecompute;
    set(main, recomputes ? value(kGamma, 0) * value(kInvStd, 0) : 0, recomputes ? value(kBeta, 0) : 1);
    (&means[i / 2].x)[i % 2] = value(kMean, 0);
    set(other, value(kScale, 0), value(kBias, 0));
  }
};

template <class T, int kColumns, TileKind kKind>
class TileEpilogue {
 public:
  static constexpr bool kForward = kKind == TileKind::kStatistics || kKind == TileKind::kAffine;
  static constexpr bool kSums = kKind == TileKind::kStatistics || kKind == TileKind::kGradientSums;
  using Tile = float[2][kColumns / 2];  // The upper and the lower 64 rows.

  __device__ TileEpilogue(const TiledConv& conv, const ColumnTables<kColumns>& tables, int first_column)
      : conv_(conv), tables_(tables), first_column_(first_column) {}

  // Fetches the mask, ahead of the products.
  __device__ __forceinline__ void begin(int first_row) {
    if constexpr (!kForward) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t* word = mask_word(first_row, i);
        bits_[i] = word != nullptr ? __ldg(word) : (first_row + own_row(i) < conv_.rows ? ~0U : 0U);
      }
    }
  }

  __device__ __forceinline__ void scale_correction(Tile& tile) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const ColumnPair pair = tables_.other[4 * j + quad_lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* const values = &tile[i / 2][4 * j + i % 2 * 2];
        values[0] = fmaf(values[0], pair.scale.x, pair.bias.x);
        values[1] = fmaf(values[1], pair.scale.y, pair.bias.y);
      }
    }
  }

  // `result` holds the addend if there is one.
  __device__ __forceinline__ void finish(const Tile& tile, hopper::Address result, hopper::Address x,
                                         int first_row) {
#pragma unroll
    for (std::uint32_t& bits : bits_) bits = kForward ? 0 : exchange(bits);
    if constexpr (kKind == TileKind::kStatistics) count_rows(tile, first_row);
    const int lane = threadIdx.x % 32;
    const int row_offset = (threadIdx.x % hopper::kWarpgroup / 32 * 16 + lane % 16) * kPanelRowBytes;
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = row_offset + (block / 4 * kTileRows + half * 64) * kPanelRowBytes +
                           ((block % 4 * 2 + lane / 16) ^ (lane % 8)) * 16;
        hopper::Block values, inputs;
        if (kKind != TileKind::kStatistics && conv_.adds) values.load(result + offset);
        if (kKind == TileKind::kGradientSums) inputs.load(x + offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* const sums = &tile[half][8 * block + 2 * i];
          values.pairs[i] =
              finish_pair({sums[0], sums[1]}, hopper::unpack<T>(values.pairs[i]),
                          hopper::unpack<T>(inputs.pairs[i]), 2 * block + i / 2, 2 * half + i % 2);
        }
        values.store(result + offset);
      }
    }
    if (kKind == TileKind::kAffine && conv_.launch.op.has_mask()) store_mask(first_row);
  }

  // This warp's sums over all its tiles, for each column: of y and y^2, or of g and g * (x - mean).
  __device__ __forceinline__ void store_sums(double2* columns) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      double2 low{sums_[2 * j].x, sums_[2 * j].y}, high{sums_[2 * j + 1].x, sums_[2 * j + 1].y};
      if constexpr (kForward) {
        const float2 pivot = hopper::unpack<T>(pivots_[j]);
        low = raw_sums(sums_[2 * j], pivot.x, count_);
        high = raw_sums(sums_[2 * j + 1], pivot.y, count_);
      }
      // Each step halves what a lane holds, so that four numbers take four shuffles.
      const double2 column{fold(low.x, high.x, 4), fold(low.y, high.y, 4)};
      double total = fold(column.x, column.y, 8);
      total += __shfl_xor_sync(~0U, total, 16);
      if (const int lane = threadIdx.x % 32; lane < 16)
        (&columns[8 * j + 2 * quad_lane() + lane / 4 % 2].x)[lane / 8] = total;
    }
  }

 private:
  __device__ static int quad_lane() { return threadIdx.x % 4; }
  // A thread has four rows of the tile.
  __device__ static int own_row(int i) {
    return i / 2 * 64 + threadIdx.x % hopper::kWarpgroup / 32 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
  }

  // The four threads of a row each move one word of its mask. Null if there is no such word.
  __device__ std::uint32_t* mask_word(int first_row, int i) const {
    auto* const mask = conv_.launch.args.as<std::uint32_t>(core::Port::kMask);
    const int row = first_row + own_row(i), column = first_column_ + 32 * quad_lane();
    const bool inside = row < conv_.rows && column < conv_.columns && 32 * quad_lane() < kColumns;
    return mask != nullptr && inside ? mask + (static_cast<unsigned>(row) * conv_.columns + column) / 32
                                     : nullptr;
  }

  // Between those words and each thread's own bits, which are at bit_of(j); it is its own inverse.
  __device__ static std::uint32_t exchange(std::uint32_t bits) {
    std::uint32_t result = 0;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane)
      result |= (__shfl_sync(~0U, bits, lane, 4) >> (2 * quad_lane()) & 0x03030303U) << (2 * lane);
    return result;
  }
  __device__ static constexpr std::uint32_t bit_of(int j) { return 1U << (j % 4 * 8 + j / 4 * 2); }

  __device__ __forceinline__ void store_mask(int first_row) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t bits = exchange(bits_[i]);
      if (std::uint32_t* word = mask_word(first_row, i)) *word = bits;
    }
  }

  // A thread sums about its first row, so that a large mean cancels before anything is rounded.
  __device__ __forceinline__ void count_rows(const Tile& tile, int first_row) {
    if (count_ == 0) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) pivots_[j] = hopper::pack<T>(tile[0][4 * j], tile[0][4 * j + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      inside_[i] = first_row + own_row(i) < conv_.rows ? 1 : 0;
      count_ += inside_[i];
    }
  }

  __device__ __forceinline__ void add_to_sums(int j, float2 value, float2 factor) {
    sums_[2 * j] = {sums_[2 * j].x + value.x, fmaf(value.x, factor.x, sums_[2 * j].y)};
    sums_[2 * j + 1] = {sums_[2 * j + 1].x + value.y, fmaf(value.y, factor.y, sums_[2 * j + 1].y)};
  }

  // This thread's two columns among the j-th eight, in one of its four rows. Sums are of the values as
  // stored.
  __device__ __forceinline__ std::uint32_t finish_pair(float2 value, float2 addend, float2 x, int j,
                                                       int row) {
    const ColumnPair& pair = tables_.main[4 * j + quad_lane()];
    std::uint32_t& bits = bits_[row];
    if constexpr (kKind == TileKind::kStatistics) {
      const std::uint32_t stored = hopper::pack<T>(value.x, value.y);
      const float2 y = hopper::unpack<T>(stored), pivot = hopper::unpack<T>(pivots_[j]);
      // Rows beyond the last are zero, and stay so.
      const float2 offset{fmaf(-pivot.x, inside_[row], y.x), fmaf(-pivot.y, inside_[row], y.y)};
      add_to_sums(j, offset, offset);
      return stored;
    } else if constexpr (kKind == TileKind::kAffine) {
      const float2 z_scale = tables_.other[4 * j + quad_lane()].scale;
      value = {activate(fmaf(addend.x, z_scale.x, fmaf(value.x, pair.scale.x, pair.bias.x))),
               activate(fmaf(addend.y, z_scale.y, fmaf(value.y, pair.scale.y, pair.bias.y)))};
      const std::uint32_t stored = hopper::pack<T>(value.x, value.y);
      if ((stored & 0x7fffU) != 0) bits |= bit_of(j);
      if ((stored & 0x7fff0000U) != 0) bits |= 2 * bit_of(j);
      return stored;
    } else {
      const float2 mean = tables_.means[4 * j + quad_lane()], offset{x.x - mean.x, x.y - mean.y};
      const bool low = (bits & bit_of(j)) != 0 && !(kSums && fmaf(offset.x, pair.scale.x, pair.bias.x) <= 0);
      const bool high =
          (bits & 2 * bit_of(j)) != 0 && !(kSums && fmaf(offset.y, pair.scale.y, pair.bias.y) <= 0);
      const std::uint32_t stored =
          hopper::pack<T>(low ? value.x + addend.x : 0, high ? value.y + addend.y : 0);
      if constexpr (kSums) add_to_sums(j, hopper::unpack<T>(stored), offset);
      return stored;
    }
  }

  __device__ float activate(float value) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(conv_.launch.op.relu ? 0.0F : -INFINITY));
    return value;
  }

  const TiledConv& conv_;
  const ColumnTables<kColumns>& tables_;
  int first_column_;
  std::uint32_t bits_[4] = {};
  float2 sums_[kColumns / 4] = {};
  std::uint32_t pivots_[kColumns / 8] = {};  // Pairs of T.
  float inside_[4] = {}, count_ = 0;  // 1 for each of this tile's rows that exists; their total so far.
};

}  // namespace twinfuse::native
