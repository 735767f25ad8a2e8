// A 1x1 convolution's data gradient, and a sum over the pixels whose factors that has on chip: its own weight
// gradient, or the kProducts of its result. On compute capability 9.0.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native {

Kernels paired_gradients_kernels(const core::Op& op, const gpu::Hardware& hardware);

// The kernel's argument. A block keeps to one slab of dx's channels, and to one of `parts` shares of the
// steps. Its two warpgroups either take 64 channels each of the same step, or take steps in turn.
struct PairedGradients {
  static constexpr int kMemory = 226 << 10;  // Shared bytes for the filter and the stages.

  CUtensorMap dy, filter, dx, addend;
  CUtensorMap x, other_x;  // The first op's and the second's.
  CUtensorMap norm_x;
  Launch data, other;
  Producer norm, tail;  // A kBnApply that makes dy, and a tail that makes the other x.
  float* partial;       // For each summer, the second op's matrix; and then its sums, if it has any.
  int sides, slabs, parts;
  int steps;  // Of 64 pixels.
  // With a factor for each image, no step has pixels of two. Without, the batch is one image.
  int pixels;
  Divisor image_steps;
  // A stage has panels of dy, of the norm's x, of dx, of x and of the other x, from these bytes on. The last
  // two may be absent, or the same.
  int norm_x_at, dx_at, x_at, other_x_at, stage_bytes, stages;
  int loaded_bytes;
  // Of a z that is spread by two: how many of its rows a step may need. They arrive in the panels of dx.
  int addend_rows;
  Divisor width, height;
  int dy_panels, other_x_panels;
  int columns;  // Of the second op's products, which have a row for each channel of dx.

  int summers() const { return 2 / sides * parts; }
};

void launch_paired_gradients(const PairedGradients& pair);

}  // namespace twinfuse::native
