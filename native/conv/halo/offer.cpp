#include "native/conv/halo/offer.hpp"

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "native/conv/halo/layout.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

using core::Op;
using core::OpKind;

std::size_t workspace_bytes(const Op& op, const halo::Layout& layout) {
  const core::Geometry& g = op.shape;
  if (op.kind == OpKind::kWeightGrad)
    return sizeof(float) * layout.parts * layout.splits * g.k * layout.taps * layout.group_c.value();
  return convolution_sum_bytes(op, layout.parts);
}

void run_halo(const halo::Layout& layout, const Launch& launch) {
  if (launch.op.kind == OpKind::kWeightGrad) {
    halo::launch_weight_gradient(layout, launch);
    return add_partial_products(launch, layout.parts * layout.splits, false);
  }
  halo::launch_convolution(layout, launch);
  finish_convolution_sums(launch, layout.parts);
}

}  // namespace

bool has_halo_stages(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  if (!core::is_16_bit(op.dtype) || op.shape.is_pointwise()) return false;
  if (op.kind != OpKind::kDataGrad) return core::has_only<&P::affine, &P::activation, &E::moments>(op);
  return op.epilogue.bn_sums
             ? op.gate() == core::Gate::kRecompute && core::has_only<&E::activation, &E::bn_sums>(op)
             : core::has_only<&E::accumulate>(op);
}

Kernels halo_kernels(const Op& op, const gpu::Hardware& hardware) {
  Kernels kernels;
  for (const int stages : {2, 1}) {
    const std::optional<halo::Layout> layout =
        has_halo_stages(op) ? halo::lay_out(op, stages, hardware) : std::nullopt;
    if (!layout) continue;
    kernels.push_back(
        {core::text("halo kernel, ", stages == 2 ? "two stages, " : "", layout->tile_images.value(), " x ",
                    layout->tile_rows.value(), " x ", layout->tile_columns.value(), " x ",
                    layout->slab_bundles * layout->target.bundle_packs * kVector),
         workspace_bytes(op, *layout),
         [layout = *layout](const Launch& launch) { run_halo(layout, launch); }});
  }
  return kernels;
}

}  // namespace twinfuse::native
