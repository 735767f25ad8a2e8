// The line-buffer kernels: 3x3 convolutions with up to 32 channels in a group. Each warp walks down a strip
// of 14 columns and 32 channels, and copies each line of that once.
//
// The source is x, or dy in a data gradient. A bundle is 16 channels, and the filter of smaller groups is
// block-diagonal. A slab is a warp's two bundles. Groups of 32 have further kernels in dense/.
#pragma once

#include "native/common/divisor.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native::lines {

inline constexpr int kSize = 3, kTaps = kSize * kSize;
inline constexpr int kLinePixels = 16, kStripColumns = kLinePixels - (kSize - 1);
inline constexpr int kBundle = 16, kSlabBundles = 2, kSlabPacks = kSlabBundles * kBundle / kVector;
inline constexpr int kWarps = 8;        // Of a block.
inline constexpr int kFewestLines = 8;  // Of a warp, which also reads one above its own, and one below.
inline constexpr int kMostSharedSlabs = 4;
inline constexpr int kPairedPieces = kWarps / 2;  // Of a block that has two slabs.

// A warp also reads the two lines around its own, so it takes that many steps before a result is complete.
inline constexpr unsigned kLag = kSize - 1;

enum class Form {
  kPlain,
  kStrided,  // By 2. x counts as four planes of y's size, one for each phase of a row and a column.
  kFolded,   // For 16 channels in all. Two neighbouring pixels count as one, with a bundle each.
  kDense,    // For a data gradient in groups of 32, in which each bundle also meets the other.
};

// Images one below the other, with a line of padding above each.
struct Stack {
  explicit Stack(std::int64_t height) : image_lines(height + 1) {
    for (std::int64_t line = 0; line < 32; line += height + 1) padding_bits |= 1U << line;
  }

  Divisor image_lines;
  unsigned padding_bits = 0;  // Which of the 32 lines from a line of padding on are padding.
};

struct Layout {
  Form form;
  unsigned packs, width, lines;  // Of a plane.
  Stack stack;
  Divisor group;  // Its channels.

  // A piece is `warp_lines` lines of a strip. Neighbouring warps take its `slabs`, since warps of different
  // blocks drift apart, and would each fetch the cache lines that they share. blockIdx.x picks a further set
  // of slabs, and blockIdx.y further warps.
  Divisor slabs, strips;
  unsigned warp_lines, pieces;
  int blocks_across, blocks_down;

  // A weight gradient adds up that many pieces within a block: 1, 2, 4 or 8.
  unsigned block_pieces;
  // Groups of 16 use all of their products. Their parts can then keep the order of the registers.
  bool keeps_register_order;

  // Each piece of a weight gradient then reads no line twice, and ends in padding that it need not wait for.
  bool whole_images;
  // A forward block with few slabs in groups of 16 copies their filter once, for all of its warps.
  bool shares_filter;

  int copies() const { return form == Form::kFolded ? 2 : 1; }  // Of each channel.
  int parts() const { return copies() * ceil_div(pieces, block_pieces); }
};

// Also the data gradient. The workspace is as finish_convolution_sums takes it for copies() * pieces.
void launch_convolution(const Layout& layout, const Launch& launch);
// The workspace has a filter of floats for each part. It also adds them up.
void launch_weight_gradient(const Layout& layout, const Launch& launch);

}  // namespace twinfuse::native::lines
