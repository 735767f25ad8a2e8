#include "native/conv/sm90/halo/offer.hpp"

#include <algorithm>
#include <span>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "device/device.hpp"
#include "native/conv/sm90/halo/layout.hpp"
#include "native/conv/sm90/offer.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace hopper_halo {
namespace {

using core::Geometry;
using core::Op;
using core::OpKind;
using core::Port;

bool suits(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  const Geometry& g = op.shape;
  if (op.kind == OpKind::kConvForward) return core::has_only<&P::affine, &P::activation, &E::moments>(op);
  if (op.kind == OpKind::kDataGrad) return has_channel_row_epilogue(op);
  const bool undilated = g.dilation_h == 1 && g.dilation_w == 1;
  return op.kind == OpKind::kWeightGrad && core::has_only<&P::affine, &P::activation>(op) && g.r == 3 &&
         g.s == 3 && g.stride_h == g.stride_w && (g.stride_w == 1 || undilated);
}

// Whether the tiles' own pixels are all of the source, so that a prologue can write it.
bool covers_source(const Layout& layout) {
  const Box &source = layout.source, &target = layout.target;
  const auto pitch = static_cast<int>(source.pitch.value());
  return source.top <= 0 && source.top + source.lines >= target.lines && source.left <= 0 &&
         source.left + pitch >= std::min(layout.tile_columns, source.width) &&
         static_cast<int>(layout.tiles_down.value()) * layout.tile_rows >= source.height &&
         static_cast<int>(layout.tiles_across.value()) * layout.tile_columns >= source.width;
}

void map_planes(CUtensorMap* maps, const Pitched& data, const Layout& layout, const Box& box) {
  const Geometry tensor{.n = layout.images,
                        .h = box.height,
                        .w = box.width,
                        .c = box.channels,
                        .stride_h = box.stride_h,
                        .stride_w = box.stride_w};
  for (int plane = 0; plane < box.stride_h * box.stride_w; ++plane)
    maps[plane] = map_plane(data, tensor, plane,
                            {box.pitch.value(), layout.tile_images.value(), 1U * box.lines}, layout.bundle);
}

// They come first in the workspace.
std::size_t filter_block_bytes(const Layout& layout) {
  return layout.grouped ? std::size_t{1} * layout.slabs * layout.tap_count * kPanelBytes : 0;
}

void convolve(const Layout& layout, Launch launch, const Producer& norm) {
  void* const blocks =
      std::exchange(launch.workspace, core::advance(launch.workspace, filter_block_bytes(layout)));
  const Op& op = launch.op;
  const bool forward = op.kind == OpKind::kConvForward;
  Convolution conv{.layout = layout, .launch = launch, .norm = norm};
  map_planes(conv.source, {launch, forward ? Port::kX : Port::kDy, norm}, layout, layout.source);
  map_planes(conv.target, {launch, forward ? Port::kY : Port::kDx}, layout, layout.target);
  if (op.epilogue.bn_sums) map_planes(conv.x, {launch, Port::kX}, layout, layout.target);
  if (norm.exists()) map_planes(&conv.norm_x, norm.x, layout, layout.source);
  const int taps = op.shape.r * op.shape.s;
  if (layout.grouped) launch_filter_blocks(layout, launch, blocks);
  conv.filter = layout.grouped ? map_filter(blocks, std::int64_t{layout.slabs} * kPanel, taps, kPanel, kPanel)
                               : map_filter(launch.args[Port::kW], op.shape.k, taps, op.shape.c, kPanel);
  launch_convolution(conv);
  finish_convolution_sums(launch, layout.summers());
}

// The layout lists the taps plane by plane.
WeightGradient::Row row_of(const Layout& layout, int row) {
  std::vector<std::vector<std::pair<Tap, int>>> runs;
  for (const Phase& phase : std::span(layout.phases, layout.phase_count)) {
    auto& run = runs.emplace_back();
    for (int i = phase.end_tap; i-- > phase.first_tap;) {
      if (layout.taps[i].index / 3 == row) run.emplace_back(layout.taps[i], phase.plane);
    }
  }
  std::ranges::sort(runs, std::greater(), [](const auto& run) { return run.size(); });
  WeightGradient::Row result{};
  for (int i = 0, tap = 0; tap < 3; ++i) {
    result.offsets[i] = runs[i].front().first.offset;
    result.planes[i] = runs[i].front().second;
    for (const auto& each : runs[i]) result.taps[tap++] = each.first.index;
  }
  return result;
}

Launcher weight_gradient_launcher(const Layout& layout) {
  return [bare = WeightGradient{.layout = layout,
                                .rows = {row_of(layout, 0), row_of(layout, 1), row_of(layout, 2)}}](
             const Launch& launch) {
    WeightGradient work = bare;
    work.launch = launch;
    map_planes(&work.source, {launch, Port::kDy}, work.layout, work.layout.source);
    map_planes(work.target, {launch, Port::kX}, work.layout, work.layout.target);
    launch_weight_gradient(work);
    add_partial_products(launch, work.layout.parts, false);
  };
}

}  // namespace
}  // namespace hopper_halo

Kernels hopper_halo_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  using namespace hopper_halo;
  const Members members(op);
  const core::Op conv = members.first();
  const bool differentiates = op.attached.bn_apply != core::Made::kNo;
  if (op.is_pair() || op.attached.tail != core::Made::kNo ||
      (differentiates && conv.kind != core::OpKind::kDataGrad) || !hopper_halo::suits(conv))
    return {};
  const core::Geometry& g = conv.shape;
  Kernels kernels;
  const Change change =
      differentiates ? Change::kNormGradient : (conv.prologue.affine ? Change::kNorm : Change::kNone);
  for (const Layout& layout : lay_out(conv, change, hardware.multiprocessors)) {
    if (differentiates && !covers_source(layout)) continue;
    const std::string name =
        core::text("wgmma halo kernel, ", layout.tile_images.value(), " x ", layout.tile_rows, " x ",
                   layout.tile_columns, layout.group_rows > 8 ? " in strips" : "");
    if (conv.kind == core::OpKind::kWeightGrad) {
      kernels.push_back({name, sizeof(float) * layout.parts * g.k * 9 * (g.c / g.groups),
                         weight_gradient_launcher(layout)});
      continue;
    }
    kernels.push_back(
        {name, filter_block_bytes(layout) + convolution_sum_bytes(conv, layout.summers()),
         [=](const Launch& launch) { convolve(layout, members.first(launch), members.bn_apply(launch)); }});
  }
  return kernels;
}

}  // namespace twinfuse::native
