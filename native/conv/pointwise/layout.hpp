// 1x1 convolutions on mma.sync and cp.async, from compute capability 8.0 on. Unless stated, a block
// is small, and two share a multiprocessor: one stores while the other multiplies.
#pragma once

#include "native/common/divisor.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native::pointwise {

inline constexpr int kBlockThreads = 128, kWarps = kBlockThreads / 32, kResident = 2;
inline constexpr int kStages = 4;
inline constexpr int kStepLength = 32;  // The terms of each sum that a stage holds.

// A 16-bit [rows, channels] tensor, which may be a slice. Channels count in Packs of kVector.
struct Matrix {
  Matrix() = default;
  Matrix(void* values, std::int64_t channels, const core::Slice& slice = {})
      : data(values),
        packs(static_cast<int>(channels / kVector)),
        first(slice.first / kVector),
        pitch(slice.pitch == 0 ? packs : slice.pitch / kVector) {}

  TWINFUSE_PORTABLE unsigned at(int row, int pack) const { return 1U * row * pitch + first + pack; }

  void* data = nullptr;
  int packs = 0, first = 0, pitch = 0;
};

// The activations that an epilogue can apply or recompute. Each costs compile time in 64 places.
inline constexpr Activation kEpilogueActivations[] = {
    Activation::kNone, Activation::kRelu, Activation::kRelu6, Activation::kSilu, Activation::kHardswish};

// result = [z correction^T +] input filter^T. A data gradient's filter is transposed first, unless it is
// Resident.
struct Convolution {
  static constexpr int kWarpRows = 64, kWarpColumns = 32;

  TWINFUSE_PORTABLE int stage_bytes() const { return (tile_rows + tile_columns) * kStepLength * 2; }
  TWINFUSE_PORTABLE int first_row(int tile) const {
    return (reversed ? row_tiles - 1 - tile : tile) * tile_rows;
  }

  int rows, columns;
  Divisor pixels;               // Of an image.
  int tile_rows, tile_columns;  // With 1, 2 or 4 warps across, or up to 8 if Resident.
  int row_tiles, column_tiles;
  int row_shares;  // Each block keeps to one tile of columns, and to one share of the tiles of rows.
  int row_step;    // From one of its tiles to the next.
  int warps_down;  // Of a block. Each has a row of sums in the workspace.
  int correction_steps, steps;  // The second includes the first.
  bool reversed;                // It starts at the last rows, which are still in the L2 cache.
  bool has_small_filter;        // All blocks would queue for it at the same few places in the L2 cache.
  Matrix input, filter, z, correction;
  Matrix result, addend, x;
};

// A Convolution whose filter stays in registers, for an input that is padded to `depth` channels. A stage
// holds a whole tile, and one block fills a multiprocessor.
struct Resident {
  static constexpr int kThreads = 256, kWarpRows = 16, kShallowest = 32, kDeepest = 512, kGatedColumns = 128;

  constexpr int width() const { return depth <= 128 ? kVector : 4; }  // A thread's channels of the result.
  constexpr int warp_columns() const { return 8 * width(); }
  // Two warps then share the terms of each sum, and each finishes half of the rows.
  constexpr bool is_split() const { return depth == kDeepest; }
  constexpr int handed_bytes() const { return is_split() ? kThreads * 2 * width() * 4 : 0; }
  constexpr int tile_rows() const { return depth == 256 ? 64 : 8192 / depth; }
  constexpr int stage_bytes() const { return tile_rows() * (depth + (gates ? kGatedColumns : 0)) * 2; }
  // Where much is written for what is read, more stages only let some multiprocessors starve the others.
  constexpr int stages() const {
    return depth < kDeepest ? 3 : (gpu::kPortableSharedBytes - handed_bytes()) / stage_bytes();
  }

  int depth;
  bool gates;  // A data gradient with a norm's sums, at kDeepest. A stage then also holds the tile of x.
};

// left^T right, where one is dy and the other x. The workspace is as add_partial_products takes it.
struct Products {
  static constexpr int kWarpRight = 64;  // A warp's channels.

  struct Block {
    constexpr int threads() const { return 32 * left * right / warp_left / kWarpRight; }
    constexpr int resident() const { return kResident * kBlockThreads / threads(); }
    constexpr int stage_bytes() const { return (left + right) * kStepLength * 2; }
    constexpr int stages() const { return gpu::kPortableSharedBytes / resident() / stage_bytes(); }

    int left, right, warp_left;  // Channels.
  };
  // All but the first fill a multiprocessor. The last is for weight gradients alone.
  enum Shape { kTall, kFlat, kLarge };
  static constexpr Block block(Shape shape) {
    return shape == kTall ? Block{128, 64, 32} : shape == kFlat ? Block{64, 256, 32} : Block{128, 256, 64};
  }

  Shape shape;
  int rows, steps, parts;
  int left_tiles, right_tiles;
  int left_packs;  // Of each tile. They share the channels evenly.
  bool x_is_left;
  Matrix left, right;
};

// x^T x. A team of warps has all channels of some rows, and makes a part. One block fills a multiprocessor.
struct Gram {
  static constexpr int kNarrow = 64, kWide = 128;  // The widths that the channels are padded to.
  static constexpr int kMultiplyingWarps = 4, kTeamRows = 64, kSide = 16, kMostBlocksInOneLaunch = 144;

  TWINFUSE_PORTABLE static constexpr int team_warps(int width) { return width / kSide / 2; }
  TWINFUSE_PORTABLE static constexpr int teams(int width) { return kMultiplyingWarps / team_warps(width); }
  TWINFUSE_PORTABLE static constexpr int stage_rows(int width) { return teams(width) * kTeamRows; }
  TWINFUSE_PORTABLE static constexpr int part_quads(int width) { return width * (width + 4) / 8; }

  int width, rows, steps, blocks;
  bool one_launch;  // It then adds up the parts itself. Only for kWide.
  Matrix x;
};

void launch_transpose(const Launch& launch, void* filter);
void launch_convolution(const Convolution& conv, const Launch& launch);
void launch_resident(Resident shape, const Convolution& conv, const Launch& launch);
void launch_products(const Products& products, const Launch& launch);
void launch_gram_matrix(const Gram& gram, const Launch& launch);  // Also adds up the parts.

}  // namespace twinfuse::native::pointwise
