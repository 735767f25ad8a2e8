// The line-buffer kernels: 3x3 convolutions with up to 32 channels in a group. Each warp walks down a strip
// of 14 columns and 32 channels, and copies each line of that once.
//
// The images are stacked, with one line of padding above each. The source is x, or dy in a data gradient.
// A bundle is 16 channels, and the filter of smaller groups is block-diagonal. A slab is a warp's two
// bundles.
#pragma once

#include "native/common/divisor.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native::lines {

inline constexpr int kSize = 3, kTaps = kSize * kSize;
inline constexpr int kLinePixels = 16, kStripColumns = kLinePixels - (kSize - 1);
inline constexpr int kBundle = 16, kSlabBundles = 2, kSlabPacks = kSlabBundles * kBundle / kVector;
inline constexpr int kWarps = 8;  // Of a block.

enum class Form {
  kPlain,
  kStrided,  // By 2. x counts as four planes of y's size, one for each phase of a row and a column.
  kFolded,   // For 16 channels in all. Two neighbouring pixels count as one, with a bundle each.
  kDense,    // For groups of 32, in which each bundle also meets the other.
};

struct Layout {
  TWINFUSE_PORTABLE unsigned steps() const { return warp_lines + kSize - 1; }

  Form form;
  unsigned packs, width, lines;  // Of a plane.
  Divisor image_lines;
  unsigned padding_bits;  // Which of the 32 lines from a line of padding on are padding.
  Divisor group;          // Its channels.

  // A piece is `warp_lines` lines of a strip. Neighbouring warps take its `slabs`, since warps of different
  // blocks drift apart, and would each fetch the cache lines that they share. blockIdx.y picks a further set
  // of slabs, and blockIdx.z further warps.
  Divisor slabs, strips;
  unsigned warp_lines, pieces;
  int blocks_across, blocks_down;

  // A weight gradient adds up that many pieces within a block: 1, 2, 4 or 8.
  unsigned block_pieces;
  unsigned parts() const { return (pieces + block_pieces - 1) / block_pieces; }
};

// Their workspaces are as finish_convolution_sums takes it for `pieces`, and add_partial_products for
// parts(). Form::kFolded doubles both numbers.
void launch_convolution(const Layout& layout, const Launch& launch);  // Also the data gradient.
void launch_weight_gradient(const Layout& layout, const Launch& launch);

}  // namespace twinfuse::native::lines
