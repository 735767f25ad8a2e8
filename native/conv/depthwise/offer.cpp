#include "native/conv/depthwise/offer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "device/device.hpp"
#include "native/conv/depthwise/layout.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

using core::Op;
using core::OpKind;

bool suits_depthwise(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  const core::Geometry& g = op.shape;
  const bool known_window = g.r == g.s && g.stride_h == g.stride_w && g.dilation_h * g.dilation_w == 1 &&
                            (((g.r == 3 || g.r == 5) && g.stride_h <= 2) || (g.r == 7 && g.stride_h == 1));
  if (std::max({g.pad_top, g.pad_bottom, g.pad_left, g.pad_right}) >= g.r) return false;
  if (!op.is_convolution() || !core::is_16_bit(op.dtype) || !known_window || g.groups != g.c || g.k != g.c ||
      g.c % 4 != 0)
    return false;
  if (op.kind != OpKind::kDataGrad) return core::has_only<&P::affine, &P::activation, &E::moments>(op);
  return op.epilogue.bn_sums
             ? op.gate() == core::Gate::kRecompute && core::has_only<&E::activation, &E::bn_sums>(op)
             : op == op.bare();
}

// The kernel reads one x.
bool suits_both_gradients(const Op& op) {
  return op.kind == OpKind::kDataGrad && op.companion.kind == OpKind::kWeightGrad &&
         op.companion.shape == op.shape &&
         op.companion.link == (op.epilogue.bn_sums ? core::Link::kDyAndX : core::Link::kDy);
}

}  // namespace

Kernels depthwise_kernels(const Op& op, const gpu::Hardware& hardware) {
  const Members members(op);
  if (!suits_depthwise(members.first()) || !suits_depthwise(members.last()) ||
      (op.is_pair() && !suits_both_gradients(op)) || op.attached.unpools || op.shape.n == 0)
    return {};
  const core::Geometry& g = op.shape;
  const bool backward = op.kind != OpKind::kConvForward, has_dx = op.kind == OpKind::kDataGrad,
             has_dw = members.last().kind == OpKind::kWeightGrad;
  const depthwise::Layout layout = depthwise::lay_out(g, backward, hardware);
  const std::size_t sum_bytes = core::aligned(convolution_sum_bytes(op, layout.parts)),
                    filter_bytes = has_dw ? sizeof(float) * layout.parts * g.c * g.r * g.s : 0;
  const auto run = [=](const Launch& launch) {
    Launch first = members.first(launch), weights = members.last(launch);
    weights.workspace = core::advance(launch.workspace, sum_bytes);
    if (backward) {
      if (!has_dx) first.args = {};
      if (!has_dw) weights.args = {};
      depthwise::launch_backward(layout, first, weights, members.bn_apply(launch));
    } else {
      depthwise::launch_forward(layout, first);
    }
    finish_convolution_sums(first, layout.parts);
    if (has_dw) add_partial_products(weights, layout.parts, false);
  };
  return {{core::text("depthwise kernel, ", layout.strip_rows, " rows, ", layout.lanes, " lanes"),
           sum_bytes + filter_bytes, run}};
}

}  // namespace twinfuse::native
