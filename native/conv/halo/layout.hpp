// How the halo kernels cut a convolution with few channels in each group into tiles. A tile of the source is
// loaded once with its border, and each tap of the filter reads it at an offset.
//
// axis.hpp says what source, target and cell are; a weight gradient counts as going forward, with dy as its
// target. A bundle is the fewest groups that fill whole Packs on both sides, and its filter is
// block-diagonal. Places in shared memory count Packs, of 16 bytes.
#pragma once

#include <optional>

#include "native/common/divisor.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native::halo {

inline constexpr int kWarps = 8;
inline constexpr int kCellsAtOnce = 64;  // A warp's, in a convolution.
inline constexpr int kMostChunks = 96, kMostPhases = 4;
inline constexpr int kFewPairs = 5,
                     kManyPairs = 13;  // Of chunks, for which a warp holds a filter's gradient.

// One axis of a Box.
struct Side {
  int size;   // Of the tensor.
  int first;  // Where the first tile starts, which may be in the padding.
  int step;   // From a tile to the next.
  int split;  // 1 if odd positions are stored apart from even ones, so that a stride of 2 reads neighbours.
  int pitch;  // From a position to the next that is stored with it.
  int odd;    // From an even position to the odd one after it.
  Divisor length;

  TWINFUSE_PORTABLE int place(int position) const {
    return (position >> split) * pitch + (position & split) * odd;
  }
};

// A tile of one tensor.
struct Box {
  Side down, across;
  int image_pitch;
  int pixels;
  int bundle_packs, row_packs;  // In a bundle, and in a pixel of the tensor.
  int size;                     // In shared memory.
};

// One Pack of a bundle's source channels, at one tap. Two make a step of the matrix instruction.
struct Chunk {
  std::uint8_t tap, pack;
};
inline constexpr std::uint8_t kNoTap = 255;  // Fills up an odd number of chunks.

struct Layout {
  Box source, target;
  int images;                                    // Of the batch.
  Divisor tile_images, tile_rows, tile_columns;  // In cells.
  int cells;                                     // In a tile, rounded up to what a warp takes at once.
  Divisor tiles_down, tiles_across;
  int tiles;

  // A block keeps to one slab of bundles, and to one of `parts` shares of the tiles.
  int bundles, slab_bundles, slabs, parts;
  Divisor group_c, group_k;
  int taps;

  // A job is `job_packs` of a bundle's target channels; in one phase, or for `job_pairs` of the chunks.
  int job_packs, job_pairs;
  Divisor jobs_across, jobs_down;
  // In a weight gradient each warp keeps to one job, and to one of `splits` shares of a tile's cells. A
  // slab's jobs may take several blocks.
  int splits, job_blocks;

  int pairs;
  int first_pair[kMostPhases + 1];
  std::uint32_t pair_offsets[kMostChunks / 2];  // From a cell's place in the source. The low half is first.
  Chunk chunks[kMostChunks];

  // Shared memory has `stages` sources, then the target or as many, the filter, and each cell's place.
  int stages;
  int target_at, filter_at, places_at;
  int shared_bytes;
};

// The best by an estimate of its time. Nothing if the kernels cannot take that shape.
std::optional<Layout> lay_out(const core::Op& op, int stages, const gpu::Hardware& hardware);

void launch_convolution(const Layout& layout, const Launch& launch);  // Also the data gradient.
// Its workspace has a gradient in f32 for each part and split.
void launch_weight_gradient(const Layout& layout, const Launch& launch);

}  // namespace twinfuse::native::halo
