// Forward convolutions and data gradients as a product of tiles with any epilogue, on compute capability 9.0.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native {

// Nothing for an op that the kernel cannot do.
Kernels tiled_conv_kernels(const core::Op& whole, const gpu::Hardware& hardware);

inline constexpr int kTileRows = 128;
inline constexpr int kTileMemory = 224 << 10;  // Shared bytes for the results' tiles and the stages.

// The kernel's argument. A data gradient is a forward convolution of dy here, with the filter turned around.
struct TiledConv {
  CUtensorMap input, filter, output;
  CUtensorMap addend;         // z going forward, the old dx going back.
  CUtensorMap x;              // For a batch norm's sums.
  CUtensorMap z, correction;  // The two factors of a corrected data gradient.
  Launch launch;
  Producer tail;  // It makes the input going forward, and z going back.
  core::Geometry shape;
  int rows, columns, height, width;  // Of the output.
  Divisor pixels;                    // Of one of its images.
  int row_tiles, column_tiles, tile_columns;
  int row_shares;  // Each block keeps to one tile of columns, and to one share of the tiles of rows.
  int panels, correction_panels;  // Of the channels that are summed over.
  int stages, stage_bytes;
  int resident_bytes;  // Of the filter, if it stays in shared memory, before the pipeline; otherwise zero.
  bool pointwise, adds, reversed;
};

void launch_tiled_conv(const TiledConv& conv);

}  // namespace twinfuse::native
