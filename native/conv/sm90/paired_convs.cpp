#include "native/conv/sm90/paired_convs.hpp"

#include <algorithm>
#include <bit>

#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

bool can_pair_convs(const core::Op& first, const core::Op& next) {
  using E = core::Epilogue;
  const auto is_pointwise = [](const core::Op& op) {
    return op.kind == core::OpKind::kConvForward && op.shape.is_pointwise();
  };
  const core::Geometry& g = first.shape;
  const bool stages_fit = first.epilogue.affine == core::Affine::kScaleBias &&
                          first.epilogue.residual != core::Residual::kNone &&
                          first.activation() == core::gated_relu(core::Gate::kBits) &&
                          (first.factor() == core::Factor::kNone || first.factor() == core::Factor::kImage) &&
                          core::has_only<&E::affine, &E::factor, &E::residual, &E::activation>(first);
  return is_pointwise(first) && is_pointwise(next) && stages_fit && core::has_only<&E::moments>(next) &&
         next.moments() != core::Moments::kNone && g.c <= PairedConvs::kMostInputPanels * kPanel &&
         g.k % 32 == 0 && g.k <= PairedConvs::kMostWide && next.shape.k <= 4 * kPanel;
}

}  // namespace

Kernels paired_convs_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  using core::Port;
  const Members members(op);
  const core::Op next = members.last();
  if (op.companion.link != core::Link::kResult || op.has_slices() || !can_pair_convs(members.first(), next))
    return {};
  PairedConvs layout{};
  layout.rows = static_cast<int>(op.shape.rows());
  layout.tiles = panels_for(layout.rows, PairedConvs::kRows);
  layout.blocks = std::min(layout.tiles, hardware.multiprocessors);
  layout.pixels = Divisor(op.shape.h * op.shape.w);
  layout.input_panels = panels_for(op.shape.c);
  layout.wide_panels = panels_for(op.shape.k);
  const auto next_panels = static_cast<int>(std::bit_ceil(1U * panels_for(next.shape.k)));
  layout.next_columns = next_panels * kPanel;
  layout.stage_bytes =
      std::max(PairedConvs::kRowPanelBytes + (layout.input_panels + next_panels) * kPanelBytes,
               next_panels * PairedConvs::kRowPanelBytes);
  layout.stages = PairedConvs::kMemory / layout.stage_bytes;
  const auto run = [=](const Launch& launch) {
    PairedConvs pair = layout;
    pair.first = members.first(launch);
    pair.next = members.last(launch);
    pair.tail = members.tail(launch);
    const core::Args& args = pair.first.args;
    const std::int64_t c = launch.op.shape.c, wide = launch.op.shape.k, k = pair.next.op.shape.k;
    pair.x = map_matrix(pair.tail.input_or(args[Port::kX]), pair.rows, c, PairedConvs::kRows);
    pair.z = map_matrix(args[Port::kZ], pair.rows, wide, PairedConvs::kRows);
    pair.y = map_matrix(args[Port::kY], pair.rows, wide, 16);
    pair.filter = map_matrix(args[Port::kW], wide, c, kPanel);
    pair.next_y = map_matrix(pair.next.args[Port::kY], pair.rows, k, kPanel);
    pair.next_filter = map_matrix(pair.next.args[Port::kW], k, wide, pair.next_columns);
    launch_paired_convs(pair);
    finish_convolution_sums(pair.next, 2 * pair.blocks);
  };
  return {{"paired convolutions kernel", convolution_sum_bytes(next, 2 * layout.blocks), run}};
}

}  // namespace twinfuse::native
