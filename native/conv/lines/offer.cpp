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

Layout lay_out(const core::Geometry& g, const gpu::Hardware& hardware) {
  constexpr int kFewestLines = 8;  // A warp also reads one above its own, and one below.
  const int strips = ceil_div(g.w, kStripColumns), slabs = ceil_div(g.c / kVector, kSlabPacks);
  const std::int64_t lines = g.n * (g.h + 1);
  const int warps = std::max(hardware.multiprocessors / slabs, 1) * kWarps;
  const int warp_lines = std::max(ceil_div(lines, std::max(warps / strips, 1)), kFewestLines);
  return {.packs = static_cast<unsigned>(g.c / kVector),
          .width = static_cast<unsigned>(g.w),
          .lines = static_cast<unsigned>(lines),
          .image_lines = Divisor(g.h + 1),
          .strips = Divisor(strips),
          .warp_lines = static_cast<unsigned>(warp_lines),
          .slabs = slabs,
          .blocks = ceil_div(std::int64_t{strips} * ceil_div(lines, warp_lines), kWarps),
          .group = Divisor(g.c / g.groups)};
}

}  // namespace
}  // namespace lines

Kernels line_buffer_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  if (!has_halo_stages(op) || !lines::suits(g)) return {};
  const lines::Layout layout = lines::lay_out(g, hardware);
  if (op.kind == core::OpKind::kWeightGrad) {
    const auto run = [layout](const Launch& launch) {
      lines::launch_weight_gradient(layout, launch);
      add_partial_products(launch, layout.blocks, false);
    };
    return {{"line-buffer kernel", sizeof(float) * layout.blocks * g.k * lines::kTaps * layout.group.value(),
             run}};
  }
  const auto run = [layout](const Launch& launch) {
    lines::launch_convolution(layout, launch);
    finish_convolution_sums(launch, layout.blocks);
  };
  return {{"line-buffer kernel", convolution_sum_bytes(op, layout.blocks), run}};
}

}  // namespace twinfuse::native
