// A residual block's last 1x1 convolution with all its epilogue, and the next block's first with its
// statistics, on compute capability 9.0. The wide tensor between them is written, but not read again.
#pragma once

#include "native/candidate.hpp"
#include "native/common/divisor.hpp"
#include "native/common/members.hpp"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native {

Kernels paired_convs_kernels(const core::Op& op, const gpu::Hardware& hardware);

// The kernel's argument. A tile takes several stages: one for its x, one for each panel of the wide tensor,
// and one for the second result. That of a panel has z, and then both filters' parts.
struct PairedConvs {
  static constexpr int kMemory = 204 << 10;  // Shared bytes for the stages.
  static constexpr int kRows = 128, kRowPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kMostInputPanels = 2, kMostWide = 1024;

  CUtensorMap x, z, y, filter;
  CUtensorMap next_y, next_filter;
  Launch first, next;
  Producer tail;  // It makes x.
  int rows, tiles, blocks;
  Divisor pixels;  // Of an image.
  int input_panels, wide_panels;
  int next_columns;  // The second result's channels, rounded up to 64, 128 or 256.
  int stage_bytes, stages;
};

void launch_paired_convs(const PairedConvs& pair);

}  // namespace twinfuse::native
