// How the halo kernels of compute capability 9.0 cut a convolution into tiles. A tile of the source is loaded
// once with its border, 64 channels at a time, and each tap of the filter reads it from another row on.
// axis.hpp says what source, target and cell are; a weight gradient counts as going back, with x as its
// target.
//
// In shared memory a tile is [lines, images, pitch] of pixels. A product takes those in groups of eight:
// - A flat tile has whole lines, and the groups follow one another. The border's column then gives results
//   that nobody wants, and serves as the left border of one line and the right border of the one before.
// - A strip is eight cells wide, and each line of each image is one group.
// A grouped convolution runs as bundles of whole groups, each like a dense one with a block-diagonal filter.
// With a stride, the larger tensor is split into planes: one for each phase down and across.
#pragma once

#include <vector>

#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native::hopper_halo {

inline constexpr int kMostTaps = 49, kMostPlanes = 4;
inline constexpr int kMemory = 226 << 10;  // Shared bytes for tiles.

inline constexpr int kPrologueWarps = 3, kPrologueBatch = 32 * kPrologueWarps;  // The latter in pixels.
inline constexpr int kEpilogueBatch = 32;

// The widths for which a convolution has products.
inline constexpr int kWidths[] = {64, 112, 160, 208, 224, 256};

// A tile of one plane of a tensor.
struct Box {
  int height, width, channels;  // Of the tensor.
  int stride_h, stride_w;       // Plane i starts at the pixel (i / stride_w, i % stride_w).
  int top, left;                // From the tile's first cell, within the plane.
  int lines;
  Divisor pitch;
  int pixels;
  int bytes;  // In shared memory, with all that a product may read.
};

struct Tap {
  std::uint16_t offset;  // In pixels of the source's tile.
  std::uint8_t index;    // In the filter.
  std::uint8_t plane;    // Of the source.
  std::uint8_t run;      // How many taps read that tile, from this one on.
  bool opens_phase;
};

// The taps that make one plane of the target.
struct Phase {
  int plane, first_tap, end_tap;
  int first_load;  // Of the source, for each panel of its channels.
};

struct Layout {
  Box source, target;
  int images;           // Of the batch.
  Divisor tile_images;  // These three are a tile's, in cells.
  int tile_rows, tile_columns;
  Divisor tiles_down, tiles_across;
  int tiles;
  int width;       // Of the products: the target's pixels, rounded up.
  int group_rows;  // From one of the source's groups to the next.

  int phase_count, tap_count, load_count;
  Phase phases[kMostPlanes];
  Tap taps[kMostTaps];

  // A block keeps to one slab of channels, and to one of `parts` shares of the tiles. In a convolution, the
  // two warpgroups either take 64 channels each of the same tile, or take tiles in turn.
  int panels, slabs, parts;
  bool grouped;  // Then a slab is a bundle, and reads the same channels of the source.
  int bundle;    // The channels that a copy moves: kPanel, unless groups do not fill that.
  bool shares_source;
  int stages, stage_bytes;
  int filter_stages;  // Zero if the filter stays in shared memory.
  int filter_bytes;   // For each warpgroup with channels of its own.

  // Each has a row of sums in the workspace.
  int summers() const { return shares_source ? parts : 2 * parts; }
};

// What a prologue does to each tile. A norm's gradient takes room for one tile of that norm's x.
enum class Change { kNone, kNorm, kNormGradient };

// The best few by an estimate of their time, the best first. None if the kernels cannot take that shape.
// `op` is a convolution or one of its gradients.
std::vector<Layout> lay_out(const core::Op& op, Change change, int multiprocessors);

struct Convolution {
  CUtensorMap source[kMostPlanes], target[kMostPlanes], filter;
  CUtensorMap x[kMostPlanes];  // For a batch norm's sums.
  CUtensorMap norm_x;
  Layout layout;
  Launch launch;
  Producer norm;  // A kBnApply that makes the source.
};

// Its workspace has a gradient in f32 for each part.
struct WeightGradient {
  CUtensorMap source, target[kMostPlanes];
  Layout layout;
  Launch launch;
  // For each row of the filter, its taps from left to right in the source. With a stride, the two that share
  // a plane of x come first.
  struct Row {
    int planes[2], offsets[2], taps[3];
  } rows[3];
};

// Writes a grouped convolution's filter as [slabs, kPanel, taps, kPanel].
void launch_filter_blocks(const Layout& layout, const Launch& launch, void* blocks);
void launch_convolution(const Convolution& conv);  // Also the data gradient.
void launch_weight_gradient(const WeightGradient& gradient);

}  // namespace twinfuse::native::hopper_halo
