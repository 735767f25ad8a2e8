// The stem's convolution and its weight gradient on compute capability 9.0. A block is one warpgroup, and
// takes 64 channels of tiles that are 16 output pixels high and 8 wide.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"
#include "native/stem/kernels.hpp"

namespace twinfuse::native::hopper_stem {

inline constexpr int kLines = 16, kColumns = 8, kTileBytes = kLines * kColumns * kPanelRowBytes;

// A filter is computed as if it were one of these squares, with zeros for the taps that it lacks.
inline constexpr int kSmallSide = 3, kLargeSide = kStemFilter;

// Where a weight gradient's dy comes from: memory, an attached kBnApply, or one that unpools.
enum class Source { kStored, kNorm, kPooledNorm };
// The windows of a stem_pool that a tile lies in. Five columns would do, but with eight each line has the
// same swizzle.
inline constexpr int kPooledLines = kLines / 2 + 1, kPooledColumns = 8;

TWINFUSE_PORTABLE constexpr int resident_blocks(int side, Source source = Source::kStored) {
  return side == kSmallSide && source == Source::kStored ? 3 : 2;
}

// For a stem's op, if it is a weight gradient or takes statistics. The zero taps can spread an Inf of the
// image one pixel further than the filter does, which those two would carry to all results anyway.
Kernels kernels(const core::Op& op, const gpu::Hardware& hardware);

// The kernels' argument.
struct Stem {
  CUtensorMap output;  // y or dy
  CUtensorMap norm_dy, norm_x, argmax;
  Launch launch;
  Source source;
  Producer norm;
  const float *mean, *invstd, *gamma, *beta;  // For the gate of one that unpools.
  int side, p, q;
  Divisor tiles_down, tiles_across;
  int tiles, parts, slabs;
  Divisor pitch;  // Of a patch.
  int lines;
};

void launch_forward(const Stem& stem);
void launch_weight_gradient(const Stem& stem);  // Its workspace has a gradient in f32 for each part.

}  // namespace twinfuse::native::hopper_stem
