#include "native/conv/lines/offer.hpp"

#include <algorithm>
#include <optional>

#include "base/text.hpp"
#include "native/conv/halo/offer.hpp"
#include "native/conv/lines/dense/layout.hpp"
#include "native/conv/lines/layout.hpp"

namespace twinfuse::native {
namespace lines {
namespace {

std::optional<Form> form_of(const core::Geometry& g) {
  const std::initializer_list<int> ones{g.dilation_h, g.dilation_w, g.pad_top,
                                        g.pad_bottom, g.pad_left,   g.pad_right};
  const bool suits = g.r == kSize && g.s == kSize &&
                     std::ranges::all_of(ones, [](int each) { return each == 1; }) &&
                     g.stride_h == g.stride_w && g.c == g.k && g.c % kVector == 0 && g.rows() > 0;
  if (!suits) return std::nullopt;
  const std::int64_t group = g.c / g.groups;
  if (group == kSlabBundles * kBundle && g.stride_h == 1) return Form::kDense;
  if (kBundle % group != 0) return std::nullopt;
  if (g.stride_h == 1) return g.c == kBundle && g.w % 2 == 0 ? Form::kFolded : Form::kPlain;
  if (g.stride_h == 2 && g.h % 2 == 0 && g.w % 2 == 0) return Form::kStrided;
  return std::nullopt;
}

// The shape that the warps walk over.
core::Geometry plane_of(core::Geometry g, Form form) {
  if (form == Form::kStrided || form == Form::kFolded) g.w /= 2;
  if (form == Form::kStrided) g.h /= 2;
  if (form == Form::kFolded) {
    g.c *= 2;
    g.groups *= 2;
  }
  return g;
}

Layout lay_out(const core::Geometry& g, Form form, int slabs, int blocks, bool for_weights) {
  const int strips = ceil_div(g.w, kStripColumns), blocks_down = ceil_div(g.c / kVector, slabs * kSlabPacks);
  const std::int64_t lines = g.n * (g.h + 1);
  const int warps = std::max(blocks / blocks_down, 1) * kWarps;
  const int least = std::max(ceil_div(lines, std::max(warps / slabs / strips, 1)), kFewestLines),
            rounded = ceil_div(least, g.h + 1) * static_cast<int>(g.h + 1);
  const bool whole_images = for_weights && rounded <= least + int{kLag};
  const int warp_lines = whole_images ? rounded : least, pieces = strips * ceil_div(lines, warp_lines),
            block_pieces = kWarps % slabs == 0 ? kWarps / slabs : 1;
  return {.form = form,
          .packs = static_cast<unsigned>(g.c / kVector),
          .width = static_cast<unsigned>(g.w),
          .lines = static_cast<unsigned>(lines),
          .stack = Stack(g.h),
          .group = Divisor(g.c / g.groups),
          .slabs = Divisor(slabs),
          .strips = Divisor(strips),
          .warp_lines = static_cast<unsigned>(warp_lines),
          .pieces = static_cast<unsigned>(pieces),
          .blocks_across = ceil_div(std::int64_t{pieces} * slabs, kWarps),
          .blocks_down = blocks_down,
          .block_pieces = static_cast<unsigned>(block_pieces),
          .keeps_register_order = block_pieces == kPairedPieces && g.c == g.groups * kBundle &&
                                  g.c % (slabs * kSlabPacks * kVector) == 0,
          .whole_images = whole_images,
          .shares_filter = form == Form::kPlain && g.c == g.groups * kBundle && slabs <= kMostSharedSlabs};
}

constexpr const char* kName = "line-buffer kernel";

Kernel dense_forward_kernel(const core::Op& op, const gpu::Hardware& hardware) {
  const dense::Layout layout = dense::lay_out(op, hardware.multiprocessors);
  const auto run = [layout](const Launch& launch) {
    dense::launch_forward(layout, launch);
    finish_convolution_sums(launch, layout.parts);
  };
  return {kName, convolution_sum_bytes(op, layout.parts), run};
}

// Where memory sets the pace, a few idle multiprocessors cost nothing, and leave fewer parts to add up.
Kernels dense_weight_gradient_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const auto kernel = [&](const std::string& name, const dense::Layout& layout) {
    return Kernel{name, sizeof(float) * layout.parts * op.shape.k * kTaps * dense::kGroup,
                  [layout](const Launch& launch) { dense::launch_weight_gradient(layout, launch); }};
  };
  const int all = hardware.multiprocessors;
  const dense::Layout full = dense::lay_out(op, all), sparing = dense::lay_out(op, all - all / 20);
  Kernels kernels{kernel(kName, full)};
  if (sparing.parts < full.parts) kernels.push_back(kernel(core::text(kName, ", fewer blocks"), sparing));
  return kernels;
}

Kernel kernel(const core::Op& op, const Layout& layout) {
  if (op.kind == core::OpKind::kWeightGrad) {
    return {kName, sizeof(float) * layout.parts() * op.shape.k * kTaps * layout.group.value(),
            [layout](const Launch& launch) { launch_weight_gradient(layout, launch); }};
  }
  const int pieces = layout.copies() * static_cast<int>(layout.pieces);
  const auto run = [layout, pieces](const Launch& launch) {
    launch_convolution(layout, launch);
    finish_convolution_sums(launch, pieces);
  };
  return {kName, convolution_sum_bytes(op, pieces), run};
}

}  // namespace
}  // namespace lines

Kernels line_buffer_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const std::optional<lines::Form> form = has_halo_stages(op) ? lines::form_of(op.shape) : std::nullopt;
  if (!form) return {};
  const core::Geometry g = lines::plane_of(op.shape, *form);
  const int slabs = ceil_div(g.c / kVector, lines::kSlabPacks);
  // A thread adds up a norm's gradient sums in f32. On a small GPU, several waves of blocks keep those chains
  // short.
  constexpr int kFewestSummingBlocks = 96;
  const int waves = op.epilogue.bn_sums ? ceil_div(kFewestSummingBlocks, hardware.multiprocessors) : 1,
            blocks = waves * hardware.multiprocessors;
  // Each strip of each slab needs a warp. For the dense kernels, this keeps the grid within its limits.
  if (std::int64_t{slabs} * ceil_div(g.w, lines::kStripColumns) > blocks * lines::kWarps) return {};
  if (form == lines::Form::kDense && op.kind == core::OpKind::kConvForward)
    return {lines::dense_forward_kernel(op, hardware)};
  if (form == lines::Form::kDense && op.kind == core::OpKind::kWeightGrad)
    return lines::dense_weight_gradient_kernels(op, hardware);
  // Two slabs make whole cache lines. With few in a block, it has less of the filter to fetch, which tells on
  // small images, and a weight gradient fewer parts to write.
  const int small = op.kind == core::OpKind::kConvForward ? lines::kStripColumns / 2 : lines::kStripColumns,
            few = op.kind == core::OpKind::kWeightGrad || g.w <= small ? 2 : 4;
  return {lines::kernel(op, lines::lay_out(g, *form, slabs % few == 0 ? few : slabs, blocks,
                                           op.kind == core::OpKind::kWeightGrad))};
}

}  // namespace twinfuse::native
