#include "native/conv/lines/offer.hpp"

#include <algorithm>

#include "native/conv/halo/offer.hpp"
#include "native/conv/lines/layout.hpp"

namespace twinfuse::native {
namespace lines {
namespace {

bool suits(const core::Geometry& g) {
  const std::initializer_list<int> ones{g.stride_h, g.stride_w,   g.dilation_h, g.dilation_w,
                                        g.pad_top,  g.pad_bottom, g.pad_left,   g.pad_right};
  return g.r == kSize && g.s == kSize && std::ranges::all_of(ones, [](int each) { return each == 1; }) &&
         g.c == g.k && g.c % kVector == 0 && g.rows() > 0 && kBundle % (g.c / g.groups) == 0;
}

Layout lay_out(const core::Geometry& g, int slabs, int blocks) {
  constexpr int kFewestLines = 8;  // A warp also reads one above its own, and one below.
  const int strips = ceil_div(g.w, kStripColumns), blocks_down = ceil_div(g.c / kVector, slabs * kSlabPacks);
  const std::int64_t lines = g.n * (g.h + 1);
  const int warps = std::max(blocks / blocks_down, 1) * kWarps;
  const int warp_lines = std::max(ceil_div(lines, std::max(warps / slabs / strips, 1)), kFewestLines),
            pieces = strips * ceil_div(lines, warp_lines);
  return {.packs = static_cast<unsigned>(g.c / kVector),
          .width = static_cast<unsigned>(g.w),
          .lines = static_cast<unsigned>(lines),
          .image_lines = Divisor(g.h + 1),
          .group = Divisor(g.c / g.groups),
          .slabs = Divisor(slabs),
          .strips = Divisor(strips),
          .warp_lines = static_cast<unsigned>(warp_lines),
          .pieces = static_cast<unsigned>(pieces),
          .blocks_across = ceil_div(std::int64_t{pieces} * slabs, kWarps),
          .blocks_down = blocks_down,
          .block_pieces = static_cast<unsigned>(kWarps % slabs == 0 ? kWarps / slabs : 1)};
}

Kernel kernel(const core::Op& op, const Layout& layout) {
  constexpr const char* kName = "line-buffer kernel";
  if (op.kind == core::OpKind::kWeightGrad) {
    const auto run = [layout](const Launch& launch) {
      launch_weight_gradient(layout, launch);
      add_partial_products(launch, static_cast<int>(layout.parts()), false);
    };
    return {kName, sizeof(float) * layout.parts() * op.shape.k * kTaps * layout.group.value(), run};
  }
  const auto run = [layout](const Launch& launch) {
    launch_convolution(layout, launch);
    finish_convolution_sums(launch, static_cast<int>(layout.pieces));
  };
  return {kName, convolution_sum_bytes(op, static_cast<int>(layout.pieces)), run};
}

}  // namespace
}  // namespace lines

Kernels line_buffer_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  if (!has_halo_stages(op) || !lines::suits(g)) return {};
  const int slabs = ceil_div(g.c / kVector, lines::kSlabPacks);
  // A thread adds up a norm's gradient sums in f32. On a small GPU, several waves of blocks keep those chains
  // short.
  constexpr int kFewestSummingBlocks = 96;
  const int waves = op.epilogue.bn_sums ? ceil_div(kFewestSummingBlocks, hardware.multiprocessors) : 1,
            blocks = waves * hardware.multiprocessors;
  // Each strip of each slab needs a warp.
  if (std::int64_t{slabs} * ceil_div(g.w, lines::kStripColumns) > blocks * lines::kWarps) return {};
  // Two slabs make whole cache lines, and leave a weight gradient fewer parts to write.
  const bool in_pairs = op.kind == core::OpKind::kWeightGrad && slabs % 2 == 0;
  return {lines::kernel(op, lines::lay_out(g, in_pairs ? 2 : slabs, blocks))};
}

}  // namespace twinfuse::native
