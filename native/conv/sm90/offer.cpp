#include "native/conv/sm90/offer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "native/conv/sm90/halo/offer.hpp"
#include "native/conv/sm90/paired_convs.hpp"
#include "native/conv/sm90/paired_gradients.hpp"
#include "native/conv/sm90/tiled_conv.hpp"
#include "native/conv/sm90/tiled_products.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {

Kernels hopper_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  const auto fills_packs = [](const core::Op& each) {
    const core::Geometry& g = each.shape;
    return g.c % kVector == 0 && (!each.is_convolution() || g.k % kVector == 0);
  };
  Kernels all;
  if (!core::is_16_bit(op.dtype) || !op.slices.is_aligned() || op.attached.unpools ||
      !std::ranges::all_of(core::members(op), fills_packs, &core::Member::op))
    return all;
  if (op.attached.excited) return paired_gradients_kernels(op, hardware);
  const auto add = [&](const auto list) { append(all, list(op, hardware)); };
  if (!op.shape.is_pointwise()) add(hopper_halo_kernels);
  if (op.shape.groups > 1 || op.companion.shape.groups > 1) return all;
  for (const auto list :
       {tiled_conv_kernels, tiled_products_kernels, paired_convs_kernels, paired_gradients_kernels})
    add(list);
  // For a 1x1 convolution, all that the halo kernel adds is its prologues.
  if (op.shape.is_pointwise() && (all.empty() || op.prologue.affine)) add(hopper_halo_kernels);
  return all;
}

bool has_channel_row_epilogue(const core::Op& op) {
  using E = core::Epilogue;
  const bool gate_fits =
      op.has_mask() ? op.gate() == core::Gate::kBits && op.has_relu() && op.shape.c % 16 == 0
                    : op.gate() == (op.epilogue.bn_sums ? core::Gate::kRecompute : core::Gate::kNone);
  return gate_fits && core::has_only<&E::accumulate, &E::activation, &E::bn_sums>(op);
}

}  // namespace twinfuse::native
