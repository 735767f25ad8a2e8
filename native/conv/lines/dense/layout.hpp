// The line-buffer kernels for groups of 32 channels, forward and for the weight gradient. Their products take
// nearly as long as their memory traffic, so they waste few: several Stacks stand side by side, and a strip
// is any 16 columns of those. The column on each side of a strip is its halo.
#pragma once

#include "native/conv/lines/layout.hpp"

namespace twinfuse::native::lines::dense {

inline constexpr int kGroup = kSlabBundles * kBundle;
inline constexpr int kResultPixels = 4;  // Forward, a thread finishes that many neighbours.
inline constexpr int kTeamWarps = 2;     // That share a piece of a weight gradient.

struct Layout {
  unsigned packs, width, row_packs;
  unsigned end;  // A tensor's Packs.
  Stack stack;
  unsigned stacks, stack_rows;
  int stack_lines, all_lines;  // The last Stacks may be shorter, or empty.
  Divisor pitch;               // The columns from a Stack to the next.

  // A piece is `lines` lines of a strip, for one group. blockIdx.x picks the group, and blockIdx.y the
  // pieces, whose sums make one part.
  Divisor strips;
  unsigned lines;
  int groups, parts;
};

// With the numbers of Stacks and blocks that take the fewest steps.
Layout lay_out(const core::Op& op, int multiprocessors);

// The workspace is as finish_convolution_sums takes it for `parts`.
void launch_forward(const Layout& layout, const Launch& launch);
// The workspace has a filter of floats for each part. It also adds them up.
void launch_weight_gradient(const Layout& layout, const Launch& launch);

}  // namespace twinfuse::native::lines::dense
