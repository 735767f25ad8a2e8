#include "native/conv/sm90/paired_gradients.hpp"

#include <algorithm>

#include "device/device.hpp"
#include "native/conv/sm90/offer.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

// The sums have to fit a warpgroup's registers, and those of kProducts twice.
bool can_pair_gradients(const core::Op& data, const core::Op& other, core::Link link) {
  using P = core::Prologue;
  core::Op rest = data;
  if (rest.epilogue.spread == 2) rest.epilogue.spread = 0;
  if (data.kind != core::OpKind::kDataGrad || !data.shape.is_pointwise() || !other.shape.is_pointwise() ||
      !has_channel_row_epilogue(rest) || data.shape.k > 4 * kPanel)
    return false;
  if (link != core::Link::kResult)
    return other.kind == core::OpKind::kWeightGrad && other.shape == data.shape &&
           core::has_only<&P::affine, &P::activation>(other);
  return other.kind == core::OpKind::kProducts && core::has_only<&P::factor>(other) &&
         data.activation().is_relu_or_none() && other.shape.c <= 2 * kPanel;
}

PairedGradients lay_out_gradients(const core::Op& data, const core::Op& other, core::Link link,
                                  const core::Attached& attached, int multiprocessors) {
  const core::Geometry& g = data.shape;
  const bool products = link == core::Link::kResult, applies = attached.bn_apply != core::Made::kNo;
  PairedGradients pair{};
  pair.sides = g.c > kPanel ? 2 : 1;
  pair.slabs = panels_for(g.c, pair.sides * kPanel);
  const std::int64_t images = other.factor() != core::Factor::kNone || attached.excited ? g.n : 1;
  pair.pixels = static_cast<int>(g.rows() / images);
  pair.image_steps = Divisor(panels_for(pair.pixels));
  pair.steps = static_cast<int>(images * panels_for(pair.pixels));
  // A part that is any shorter writes more than it reads.
  constexpr int kFewestSteps = 4;
  pair.parts = std::max(std::min(multiprocessors / pair.slabs, pair.steps / kFewestSteps), 1);
  pair.columns = static_cast<int>(products ? other.shape.c : g.k);
  pair.dy_panels = panels_for(g.k);
  pair.other_x_panels = products ? panels_for(pair.columns) : (link == core::Link::kDyAndX ? 0 : pair.sides);

  const int own = pair.sides * kPanelBytes;
  pair.norm_x_at = pair.dy_panels * kPanelBytes;
  pair.dx_at = (applies ? 2 : 1) * pair.norm_x_at;
  pair.x_at = pair.dx_at + own;
  const int end_of_x = pair.x_at + (data.epilogue.bn_sums ? own : 0);
  pair.other_x_at = pair.other_x_panels > 0 ? end_of_x : pair.x_at;
  pair.stage_bytes = end_of_x + pair.other_x_panels * kPanelBytes;
  pair.loaded_bytes = pair.stage_bytes - (data.epilogue.accumulate ? 0 : own);
  if (data.epilogue.spread > 0) {
    pair.width = Divisor(g.w);
    pair.height = Divisor(g.h);
    pair.addend_rows = g.w % 2 == 0 ? kPanel / 2 : kPanel;
    pair.loaded_bytes += pair.sides * pair.addend_rows * kPanelRowBytes;
  }
  pair.stages = std::min((PairedGradients::kMemory - pair.dy_panels * own) / pair.stage_bytes, kMostStages);
  // Warpgroups that take turns each need stages of their own.
  if (pair.sides == 1) pair.stages -= pair.stages % 2;
  return pair;
}

}  // namespace

Kernels paired_gradients_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  using core::Port;
  const Members members(op);
  const core::Op data = members.first(), other = members.last();
  if (!op.is_pair() || !can_pair_gradients(data, other, op.companion.link) ||
      (op.attached.tail != core::Made::kNo && other.kind != core::OpKind::kProducts) ||
      (op.attached.excited && data.epilogue.spread > 0))
    return {};
  const PairedGradients layout =
      lay_out_gradients(data, other, op.companion.link, op.attached, hardware.multiprocessors);
  if (layout.stages < 2) return {};
  const std::size_t sum_bytes = core::aligned(convolution_sum_bytes(data, layout.summers()));
  const auto run = [=](const Launch& launch) {
    PairedGradients pair = layout;
    pair.data = members.first(launch);
    pair.other = members.last(launch);
    pair.norm = members.bn_apply(launch);
    pair.tail = members.tail(launch);
    pair.other.workspace = core::advance(launch.workspace, sum_bytes);
    pair.partial = static_cast<float*>(pair.other.workspace);
    const core::Geometry& g = launch.op.shape;
    const auto map = [&](const Pitched& tensor, std::int64_t channels) {
      return map_images(tensor, g.rows() / pair.pixels, pair.pixels, channels, kPanel);
    };
    pair.dy = map({pair.data, Port::kDy, pair.norm}, g.k);
    if (pair.norm.exists()) pair.norm_x = map(pair.norm.x, g.k);
    pair.dx = map({pair.data, Port::kDx}, g.c);
    if (pair.addend_rows > 0)
      pair.addend =
          map_matrix({pair.data, Port::kZ}, launch.op.spreading().output_rows(), g.c, pair.addend_rows);
    if (launch.op.epilogue.bn_sums) pair.x = map({pair.data, Port::kX}, g.c);
    pair.other_x = map({pair.other, Port::kX, pair.tail}, pair.other.op.shape.c);
    pair.filter = map_filter(pair.data.args[Port::kW], g.k, 1, g.c, kPanel);
    launch_paired_gradients(pair);
    finish_convolution_sums(pair.data, pair.summers());
    add_partial_products(pair.other, pair.summers(), pair.other.op.kind == core::OpKind::kProducts);
  };
  const std::size_t bytes =
      sum_bytes + sizeof(float) * layout.summers() * data.shape.c * (layout.columns + 1);
  return {{"paired gradients kernel", bytes, run}};
}

}  // namespace twinfuse::native
