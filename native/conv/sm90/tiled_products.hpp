// dy^T x summed over the pixels, on compute capability 9.0: kProducts, and the weight gradient of a 1x1
// convolution.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native {

// It also takes the group of a pivoted tail and the Gram matrix of its result.
std::vector<core::Candidate> tiled_products_candidates(const core::Op& whole, const gpu::Hardware& hardware);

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
  bool gram;  // Then `dy` is x too.
  // The op whose scale and bias apply to x first, if it has those: the weight gradient, or the tail.
  Launch prologue;
};

void launch_tiled_products(const TiledProducts& products);

}  // namespace twinfuse::native
