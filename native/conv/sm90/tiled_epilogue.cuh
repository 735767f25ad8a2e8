// What a warpgroup does with a finished tile of a convolution. It works in the accumulators' layout, and
// replaces the addend's tile in shared memory with the result.
#pragma once

#include "native/common/pivoted_sums.cuh"
#include "native/common/stages.cuh"
#include "native/conv/sm90/column_tables.cuh"
#include "native/conv/sm90/hopper.cuh"
#include "native/conv/sm90/tiled_conv.hpp"

namespace twinfuse::native {

// The multiplied kinds take a factor for each image. The general ones take any activation, and going forward
// that factor too.
enum class TileKind {
  kStatistics,
  kAffine,
  kMultipliedAffine,
  kGeneralAffine,
  kGradient,
  kMultipliedGradient,
  kGradientSums,
  kMultipliedGradientSums,
  kGeneralGradientSums
};

template <class T, int kColumns, TileKind kKind>
class TileEpilogue {
 public:
  static constexpr bool kForward = kKind < TileKind::kGradient;
  static constexpr bool kReadsX = kKind >= TileKind::kGradientSums;
  static constexpr bool kMultipliesDy =
      kKind == TileKind::kMultipliedGradient || kKind == TileKind::kMultipliedGradientSums;
  static constexpr bool kSums = kKind == TileKind::kStatistics || kReadsX;
  using Tile = float[2][kColumns / 2];  // The upper and the lower 64 rows.

  __device__ TileEpilogue(const TiledConv& conv, const ColumnTables<kColumns>& tables, int first_column)
      : conv_(conv), tables_(tables), first_column_(first_column) {}

  // Fetches the mask or the factors, ahead of the products.
  __device__ __forceinline__ void begin(int first_row) {
    if constexpr (kKind == TileKind::kMultipliedAffine || kKind == TileKind::kGeneralAffine ||
                  kMultipliesDy) {
      const T* const factors = conv_.launch.args.as<T>(core::Port::kFactor);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int image = conv_.pixels.quotient(min(first_row + own_row(i), conv_.rows - 1));
        factors_[i] = factors != nullptr ? factors[image] : T(1);
      }
    }
    if constexpr (!kForward) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t* word = mask_word(first_row, i);
        bits_[i] = word != nullptr ? __ldg(word) : (first_row + own_row(i) < conv_.rows ? ~0U : 0U);
      }
    }
  }

  // A factor may be zero, and so may the correction's scale, so the two cannot share one set of sums.
  __device__ __forceinline__ void add_multiplied(Tile& tile, const Tile& products) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int half = i / (kColumns / 2), at = i % (kColumns / 2);
      tile[half][at] =
          fmaf(products[half][at], static_cast<float>(factors_[2 * half + at % 4 / 2]), tile[half][at]);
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
  __device__ __forceinline__ void finish(Tile& tile, hopper::Address result, hopper::Address x,
                                         int first_row) {
#pragma unroll
    for (std::uint32_t& bits : bits_) bits = kForward ? 0 : exchange(bits);
    if constexpr (kKind == TileKind::kStatistics) {
      if (conv_.adds) add_tile(tile, result);  // The pivots need it.
      count_rows(tile, first_row);
    }
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = offset_of(block, half);
        hopper::Block values, inputs;
        if (kKind != TileKind::kStatistics && conv_.adds) values.load(result + offset);
        if (kReadsX) inputs.load(x + offset);
        if constexpr (kKind == TileKind::kGeneralAffine || kKind == TileKind::kGeneralGradientSums) {
          finish_block(&tile[half][8 * block], values, inputs, block, half);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float* const sums = &tile[half][8 * block + 2 * i];
            values.pairs[i] = finish_pair({sums[0], sums[1]}, widen<T>(values.pairs[i]),
                                          widen<T>(inputs.pairs[i]), 2 * block + i / 2, 2 * half + i % 2);
          }
        }
        values.store(result + offset);
      }
    }
    if (kForward && !kSums && conv_.launch.op.has_mask()) store_mask(first_row);
  }

  // This warp's sums over all its tiles, for each column: of y and y^2, or of g and g * (x - mean).
  __device__ __forceinline__ void store_sums(double2* columns) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      double2 low{sums_[2 * j].x, sums_[2 * j].y}, high{sums_[2 * j + 1].x, sums_[2 * j + 1].y};
      if constexpr (kForward) {
        const float2 pivot = widen<T>(pivots_[j]);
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

  // Of this thread's part of a block of 16 x 16, in a tile in shared memory.
  __device__ static int offset_of(int block, int half) {
    const int lane = threadIdx.x % 32, row = threadIdx.x % hopper::kWarpgroup / 32 * 16 + lane % 16;
    return (block / 4 * kTileRows + half * 64 + row) * kPanelRowBytes +
           ((block % 4 * 2 + lane / 16) ^ (lane % 8)) * 16;
  }

  __device__ __forceinline__ static void add_tile(Tile& tile, hopper::Address addend) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      hopper::Block values;
      values.load(addend + offset_of(i / 2, i % 2));
#pragma unroll
      for (int j = 0; j < 8; ++j) tile[i % 2][i / 2 * 8 + j] += values.template element<T>(j);
    }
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

  // A thread sums about the mean of its warp's first rows, so that a large mean cancels before anything is
  // rounded. One row would be a poor pivot where it is an outlier, and serves only if the tile is partial.
  __device__ __forceinline__ void count_rows(const Tile& tile, int first_row) {
    if (!has_pivots_) {
      const bool whole = first_row + kTileRows <= conv_.rows;
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const auto mean = [&](int i) {
          const float sum = warp_sum((tile[0][i] + tile[0][i + 2]) + (tile[1][i] + tile[1][i + 2]), 4);
          return whole ? sum / 32 : tile[0][i];
        };
        pivots_[j] = narrow<T>(mean(4 * j), mean(4 * j + 1));
      }
      has_pivots_ = true;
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
      const std::uint32_t stored = narrow<T>(value.x, value.y);
      const float2 y = widen<T>(stored), pivot = widen<T>(pivots_[j]);
      // Rows beyond the last are zero, and stay so.
      const float2 offset{fmaf(-pivot.x, inside_[row], y.x), fmaf(-pivot.y, inside_[row], y.y)};
      add_to_sums(j, offset, offset);
      return stored;
    } else if constexpr (kKind == TileKind::kAffine) {
      const float2 z_scale = tables_.other[4 * j + quad_lane()].scale;
      value = {activate(fmaf(addend.x, z_scale.x, fmaf(value.x, pair.scale.x, pair.bias.x))),
               activate(fmaf(addend.y, z_scale.y, fmaf(value.y, pair.scale.y, pair.bias.y)))};
      return pack_and_mark(value, j, row);
    } else if constexpr (kKind == TileKind::kMultipliedAffine) {
      const ColumnPair& z = tables_.other[4 * j + quad_lane()];
      const auto factor = static_cast<float>(factors_[row]);
      value = {activate(fmaf(fmaf(value.x, pair.scale.x, pair.bias.x), factor,
                             fmaf(addend.x, z.scale.x, z.bias.x))),
               activate(fmaf(fmaf(value.y, pair.scale.y, pair.bias.y), factor,
                             fmaf(addend.y, z.scale.y, z.bias.y)))};
      return pack_and_mark(value, j, row);
    } else {
      const float2 mean = tables_.means[4 * j + quad_lane()], offset{x.x - mean.x, x.y - mean.y};
      const bool low = (bits & bit_of(j)) != 0 && !(kSums && fmaf(offset.x, pair.scale.x, pair.bias.x) <= 0);
      const bool high =
          (bits & 2 * bit_of(j)) != 0 && !(kSums && fmaf(offset.y, pair.scale.y, pair.bias.y) <= 0);
      const std::uint32_t stored = narrow<T>(low ? value.x + addend.x : 0, high ? value.y + addend.y : 0);
      if constexpr (kSums) add_to_sums(j, widen<T>(stored), offset);
      return stored;
    }
  }

  // The mask has a bit for each result that is not zero.
  __device__ __forceinline__ std::uint32_t pack_and_mark(float2 value, int j, int row) {
    const std::uint32_t stored = narrow<T>(value.x, value.y);
    if ((stored & 0x7fffU) != 0) bits_[row] |= bit_of(j);
    if ((stored & 0x7fff0000U) != 0) bits_[row] |= 2 * bit_of(j);
    return stored;
  }

  // finish_pair for the general kinds, four pairs at once. `results` comes with the addends.
  __device__ __forceinline__ void finish_block(const float* sums, hopper::Block& results,
                                               const hopper::Block& inputs, int block, int half) {
    float values[8], u[8];
    float2 offsets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 4 * (2 * block + i / 2) + quad_lane();
      const ColumnPair &own = tables_.main[column], &other = tables_.other[column];
      const float2 addend = widen<T>(results.pairs[i]);
      if constexpr (kForward) {
        const auto factor = static_cast<float>(factors_[2 * half + i % 2]);
        values[2 * i] = fmaf(fmaf(sums[2 * i], own.scale.x, own.bias.x), factor,
                             fmaf(addend.x, other.scale.x, other.bias.x));
        values[2 * i + 1] = fmaf(fmaf(sums[2 * i + 1], own.scale.y, own.bias.y), factor,
                                 fmaf(addend.y, other.scale.y, other.bias.y));
      } else {
        const float2 x = widen<T>(inputs.pairs[i]), mean = tables_.means[column];
        offsets[i] = {x.x - mean.x, x.y - mean.y};
        u[2 * i] = fmaf(offsets[i].x, own.scale.x, own.bias.x);
        u[2 * i + 1] = fmaf(offsets[i].y, own.scale.y, own.bias.y);
        values[2 * i] = sums[2 * i] + addend.x;
        values[2 * i + 1] = sums[2 * i + 1] + addend.y;
      }
    }
    if constexpr (kForward) {
      activate_all(conv_.launch.op.epilogue.activation, values);
    } else {
      chain_all(conv_.launch.op.epilogue.activation, u, 0, values);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int j = 2 * block + i / 2, row = 2 * half + i % 2;
      if constexpr (kForward) {
        results.pairs[i] = pack_and_mark({values[2 * i], values[2 * i + 1]}, j, row);
      } else {  // Rows beyond the last have no bits.
        results.pairs[i] = bits_[row] != 0 ? narrow<T>(values[2 * i], values[2 * i + 1]) : 0;
        add_to_sums(j, widen<T>(results.pairs[i]), offsets[i]);
      }
    }
  }

  __device__ float activate(float value) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(conv_.launch.op.has_relu() ? 0.0F : -INFINITY));
    return value;
  }

  const TiledConv& conv_;
  const ColumnTables<kColumns>& tables_;
  int first_column_;
  std::uint32_t bits_[4] = {};
  T factors_[4] = {};
  float2 sums_[kColumns / 4] = {};
  std::uint32_t pivots_[kColumns / 8] = {};  // Pairs of T.
  bool has_pivots_ = false;
  float inside_[4] = {}, count_ = 0;  // 1 for each of this tile's rows that exists; their total so far.
};

}  // namespace twinfuse::native
