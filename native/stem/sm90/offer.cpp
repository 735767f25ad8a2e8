#include <algorithm>

#include "native/stem/sm90/kernels.hpp"

namespace twinfuse::native::hopper_stem {

std::vector<core::Candidate> candidates(const core::Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == core::OpKind::kConvForward;
  if (g.stride_h != g.stride_w || g.n == 0 || (forward && op.moments() == core::Moments::kNone)) return {};
  Stem layout{.side = std::max(g.r, g.s) <= kSmallSide ? kSmallSide : kLargeSide,
              .p = static_cast<int>(g.p()),
              .q = static_cast<int>(g.q()),
              .tiles_down = Divisor(panels_for(g.p(), kLines)),
              .tiles_across = Divisor(panels_for(g.q(), kColumns))};
  layout.tiles = static_cast<int>(g.n * layout.tiles_down.value() * layout.tiles_across.value());
  layout.slabs = panels_for(g.k);
  layout.parts =
      std::clamp(hardware.multiprocessors * resident_blocks(layout.side) / layout.slabs, 1, layout.tiles);
  layout.pitch = Divisor(kColumns + (layout.side - 1) / g.stride_w);
  layout.lines = (kLines - 1) * g.stride_h + layout.side;
  const auto run = [=](const Launch& launch) {
    Stem stem = layout;
    stem.launch = launch;
    stem.output = map_plane(launch.args[forward ? core::Port::kY : core::Port::kDy], launch.op.shape.output(),
                            0, {kColumns, 1, kLines});
    if (forward) {
      launch_forward(stem);
      finish_convolution_sums(launch, stem.parts);
    } else {
      launch_weight_gradient(stem);
      add_partial_products(launch, stem.parts, false);
    }
  };
  const std::size_t bytes = forward ? convolution_sum_bytes(op, layout.parts)
                                    : sizeof(float) * layout.parts * g.k * g.r * g.s * g.c;
  return {kernel_candidate("wgmma stem kernel", op, hardware, bytes, run)};
}

}  // namespace twinfuse::native::hopper_stem
