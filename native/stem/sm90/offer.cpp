#include <algorithm>

#include "native/stem/sm90/kernels.hpp"

namespace twinfuse::native::hopper_stem {
namespace {

CUtensorMap map_tiles(void* data, const core::Geometry& shape) {
  return map_plane(data, shape, 0, {kColumns, 1, kLines});
}

void attach_norm(Stem& stem, const core::Op& op, const core::Args& args) {
  using enum core::Port;
  stem.norm_x = map_tiles(args[kX], op.shape.input());
  if (stem.source == Source::kNorm) {
    stem.norm_dy = map_tiles(args[kDy], op.shape);
    return;
  }
  core::Geometry pooled = op.shape.output();
  stem.norm_dy = map_plane(args[kDy], pooled, 0, {kPooledColumns, 1, kPooledLines});
  pooled.c /= 2;  // Two bytes pass for one element.
  stem.argmax = map_plane(args[kArgmax], pooled, 0, {kPooledColumns, 1, kPooledLines});
  stem.mean = args.as<float>(kMean);
  stem.invstd = args.as<float>(kInvStd);
  stem.gamma = args.as<float>(kGamma);
  stem.beta = args.as<float>(kBeta);
}

}  // namespace

Kernels kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == core::OpKind::kConvForward;
  if (g.stride_h != g.stride_w || g.n == 0 || (forward && op.epilogue.changes_values())) return {};
  if (op.attached.unpools && g.k % 16 != 0) return {};
  const Members members(op);
  const std::optional<core::Member> norm = core::member(op, core::Role::kBnApply);
  Stem layout{.source = !norm                 ? Source::kStored
                        : op.attached.unpools ? Source::kPooledNorm
                                              : Source::kNorm,
              .side = std::max(g.r, g.s) <= kSmallSide ? kSmallSide : kLargeSide,
              .p = static_cast<int>(g.p()),
              .q = static_cast<int>(g.q()),
              .tiles_down = Divisor(panels_for(g.p(), kLines)),
              .tiles_across = Divisor(panels_for(g.q(), kColumns))};
  layout.tiles = static_cast<int>(g.n * layout.tiles_down.value() * layout.tiles_across.value());
  layout.slabs = panels_for(g.k);
  layout.parts = std::clamp(
      hardware.multiprocessors * resident_blocks(layout.side, layout.source) / layout.slabs, 1, layout.tiles);
  layout.pitch = Divisor(kColumns + (layout.side - 1) / g.stride_w);
  layout.lines = (kLines - 1) * g.stride_h + layout.side;
  const auto run = [=](const Launch& launch) {
    Stem stem = layout;
    stem.launch = members.first(launch);
    stem.norm = members.bn_apply(launch);
    if (void* const output = launch.args[forward ? core::Port::kY : core::Port::kDy])
      stem.output = map_tiles(output, launch.op.shape.output());
    if (norm) attach_norm(stem, norm->op, norm->pick(launch.args));
    if (forward) {
      launch_forward(stem);
      finish_convolution_sums(launch, stem.parts);
    } else {
      launch_weight_gradient(stem);
      add_partial_products(launch, stem.parts, false);
    }
  };
  // The forward kernel takes its sums whether or not the op wants them.
  const std::size_t bytes = forward ? 2 * sizeof(double) * layout.parts * g.k
                                    : sizeof(float) * layout.parts * g.k * g.r * g.s * g.c;
  return {{"wgmma stem kernel", bytes, run}};
}

}  // namespace twinfuse::native::hopper_stem
