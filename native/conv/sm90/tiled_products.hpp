// dy^T x summed over the pixels, on compute capability 9.0: kProducts, and the weight gradient of a 1x1
// convolution.
#pragma once

#include "native/common/divisor.hpp"
#include "native/conv/sm90/tensor_map.hpp"
#include "native/kernels.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// Nothing for an op that the kernel cannot do.
core::Offer offer_tiled_products(const core::Op& op, int multiprocessors);

// The kernel's argument. A block takes 128 of the k rows, `tile_columns` of the c columns, and one part of
// the pixels.
struct TiledProducts {
  CUtensorMap dy, x;
  float* partial;  // For each part, [k, c] and then k sums of dy.
  int k, c, tile_columns;
  int row_tiles, column_tiles, parts;
  int steps;  // Of 64 pixels.
  // With a factor for each image, no step has pixels of two. Without, the batch is one image.
  const void* factors;
  Divisor image_steps;
};

void launch_tiled_products(const TiledProducts& products, DType dtype, Stream stream);

}  // namespace twinfuse::native
