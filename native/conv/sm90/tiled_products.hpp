// dy^T x summed over the pixels, on compute capability 9.0: kProducts, and the weight gradient of a 1x1
// convolution.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native {

// A kBnApply may be attached to a weight gradient, and a tail to kProducts.
Kernels tiled_products_kernels(const core::Op& whole, const gpu::Hardware& hardware);

// The kernel's argument. A block takes 128 of the k rows, `tile_columns` of the c columns, and one part of
// the pixels.
struct TiledProducts {
  static constexpr int kMemory = 224 << 10;  // Shared bytes for the stages.

  CUtensorMap dy, x, norm_x;
  float* partial;  // For each part, [k, c] and then k sums of dy.
  int k, c, tile_columns;
  int row_tiles, column_tiles, parts;
  int steps;  // Of 64 pixels.
  // With a factor for each image, no step has pixels of two. Without, the batch is one image.
  const void* factors;
  int pixels;
  Divisor image_steps;
  bool gram;                                 // Then `dy` is x too.
  int norm_x_at, x_at, stage_bytes, stages;  // A stage starts with the panels of dy.
  Launch launch;
  Producer norm, tail;
};

void launch_tiled_products(const TiledProducts& products);

}  // namespace twinfuse::native
