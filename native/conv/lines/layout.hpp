// The line-buffer kernels: 3x3 convolutions without a stride, with up to 16 channels in a group. Each warp
// walks down a strip of 14 columns and 32 channels on its own, and copies each line of that once.
//
// The images are stacked, with one line of padding above each. The source is x, or dy in a data gradient.
// A bundle is 16 channels, and its filter is block-diagonal.
#pragma once

#include "native/common/divisor.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native::lines {

inline constexpr int kSize = 3, kTaps = kSize * kSize;
inline constexpr int kLinePixels = 16, kStripColumns = kLinePixels - (kSize - 1);
inline constexpr int kBundle = 16, kSlabBundles = 2, kSlabPacks = kSlabBundles * kBundle / kVector;
inline constexpr int kWarps = 8;  // Of a block. They have the same slab of channels.
inline constexpr int kStages = 6;

struct Layout {
  TWINFUSE_PORTABLE unsigned steps() const { return warp_lines + kSize - 1; }

  unsigned packs, width, lines;
  Divisor image_lines;
  Divisor strips;       // Across an image.
  unsigned warp_lines;  // How many a warp has results for.
  int slabs, blocks;    // The second for each slab.
  Divisor group;        // Its channels.
};

// Their workspaces are as finish_convolution_sums and add_partial_products take them, with a part for each
// block.
void launch_convolution(const Layout& layout, const Launch& launch);  // Also the data gradient.
void launch_weight_gradient(const Layout& layout, const Launch& launch);

}  // namespace twinfuse::native::lines
