#include "native/conv/pointwise/offer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "device/device.hpp"
#include "native/conv/pointwise/layout.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace pointwise {
namespace {

using core::Gate;
using core::Op;
using core::OpKind;
using enum core::Port;

constexpr int kSmallFilter = 8192;  // Elements of a block's part of it.
constexpr int kFewestSteps = 8;     // A part of a sum that is any shorter writes more than it reads.

bool has_known_stages(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  if (op.kind == OpKind::kProducts) return core::has_only<&Op::gram, &Op::slices>(op);
  if (op.kind == OpKind::kWeightGrad) return core::has_only<&P::affine, &P::activation, &Op::slices>(op);
  if (std::ranges::count(kEpilogueActivations, op.activation().function) == 0) return false;
  const bool bits = op.activation() == core::gated_relu(Gate::kBits);
  if (op.kind == OpKind::kDataGrad) {
    return (bits || op.gate() == (op.epilogue.bn_sums ? Gate::kRecompute : Gate::kNone)) &&
           core::has_only<&E::corrected, &E::accumulate, &E::activation, &E::bn_sums, &Op::slices>(op);
  }
  if (op.prologue.affine || op.moments() != core::Moments::kNone)
    return op.epilogue.residual != core::Residual::kScaled &&
           core::has_only<&P::affine, &P::activation, &E::residual, &E::moments, &Op::slices>(op);
  return (bits || op.gate() == Gate::kNone) &&
         (op.factor() == core::Factor::kNone || op.factor() == core::Factor::kImage) &&
         core::has_only<&E::affine, &E::alpha, &E::factor, &E::residual, &E::residual_alpha, &E::activation,
                        &Op::slices>(op);
}

int room_for_blocks(int stage_bytes, const gpu::Hardware& hardware) {
  return hardware.multiprocessors * std::min(hardware.resident_blocks(kStages * stage_bytes), kResident);
}

Convolution lay_out_convolution(const Op& op, int warps_across, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == OpKind::kConvForward;
  Convolution conv{.rows = static_cast<int>(g.rows()),
                   .columns = static_cast<int>(forward ? g.k : g.c),
                   .pixels = Divisor(g.h * g.w),
                   .tile_rows = kWarps / warps_across * Convolution::kWarpRows,
                   .tile_columns = warps_across * Convolution::kWarpColumns,
                   .reversed = forward && g.c > g.k};
  conv.row_tiles = ceil_div(conv.rows, conv.tile_rows);
  conv.column_tiles = ceil_div(conv.columns, conv.tile_columns);
  conv.row_shares =
      std::clamp(room_for_blocks(conv.stage_bytes(), hardware) / conv.column_tiles, 1, conv.row_tiles);
  conv.correction_steps = op.epilogue.corrected ? ceil_div(g.c, kStepLength) : 0;
  conv.steps = conv.correction_steps + ceil_div(forward ? g.c : g.k, kStepLength);
  conv.row_step = (conv.reversed ? -1 : 1) * conv.row_shares * conv.tile_rows;
  conv.has_small_filter = conv.steps * conv.tile_columns * kStepLength <= kSmallFilter;
  return conv;
}

Kernel convolution_kernel(const Op& op, const Convolution& layout) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == OpKind::kConvForward;
  const std::size_t sum_bytes = core::aligned(convolution_sum_bytes(op, layout.summers()));
  const auto run = [=](const Launch& launch) {
    const core::Args& args = launch.args;
    const core::Slices& slices = launch.op.slices;
    Convolution conv = layout;
    conv.z = {args[kZ], conv.columns, slices.z};
    if (forward) {
      conv.input = {args[kX], g.c, slices.x};
      conv.filter = {args[kW], g.c};
      conv.result = {args[kY], g.k, slices.y};
      conv.addend = conv.z;
    } else {
      conv.input = {args[kDy], g.k, slices.dy};
      conv.filter = {core::advance(launch.workspace, sum_bytes), g.k};
      conv.correction = {args[kCorrection], g.c};
      conv.result = {args[kDx], g.c, slices.dx};
      if (launch.op.epilogue.accumulate) conv.addend = conv.result;
      conv.x = {args[kX], g.c, slices.x};
      launch_transpose(launch, conv.filter.data);
    }
    launch_convolution(conv, launch);
    finish_convolution_sums(launch, conv.summers());
  };
  return {core::text("pointwise kernel, ", layout.tile_rows, " x ", layout.tile_columns),
          sum_bytes + (forward ? 0 : size_of(op.dtype) * g.c * g.k), run};
}

Kernel products_kernel(const Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  const bool sums = op.kind == OpKind::kProducts, x_is_left = !sums && g.c > g.k;
  Products layout{.rows = static_cast<int>(g.rows()),
                  .steps = ceil_div(g.rows(), kStepLength),
                  .left_tiles = ceil_div(x_is_left ? g.c : g.k, Products::kLeft),
                  .right_tiles = ceil_div(x_is_left ? g.k : g.c, Products::kRight),
                  .x_is_left = x_is_left};
  const int room =
      room_for_blocks(Products::kStageBytes, hardware) / (layout.left_tiles * layout.right_tiles);
  layout.parts = std::max(std::min(room, layout.steps / kFewestSteps), 1);
  const auto run = [=](const Launch& launch) {
    const Matrix x(launch.args[kX], g.c, launch.op.slices.x),
        dy = launch.op.gram ? x : Matrix(launch.args[kDy], g.k, launch.op.slices.dy);
    Products products = layout;
    products.left = x_is_left ? x : dy;
    products.right = x_is_left ? dy : x;
    launch_products(products, launch);
    add_partial_products(launch, products.parts, sums);
  };
  return {"pointwise products kernel", sizeof(float) * layout.parts * g.k * (g.c + 1), run};
}

Kernel gram_kernel(const Op& op, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  Gram layout{.width = g.c <= Gram::kNarrow ? Gram::kNarrow : Gram::kWide,
              .rows = static_cast<int>(g.rows())};
  layout.steps = ceil_div(g.rows(), Gram::stage_rows(layout.width));
  layout.blocks = std::clamp(layout.steps / kFewestSteps, 1, hardware.multiprocessors);
  const int parts = layout.blocks * Gram::teams(layout.width);
  const auto run = [=](const Launch& launch) {
    Gram gram = layout;
    gram.x = {launch.args[kX], g.c, launch.op.slices.x};
    launch_gram_matrix(gram, launch);
    add_partial_products(launch, parts, true);
  };
  return {"pointwise Gram kernel", sizeof(float) * parts * g.c * (g.c + 1), run};
}

}  // namespace
}  // namespace pointwise

Kernels pointwise_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  // With more products for each element that is moved, wgmma is far faster.
  constexpr std::int64_t kMostProductsOnHopper = 64;
  const core::Geometry& g = op.shape;
  if (!core::is_16_bit(op.dtype) || !g.is_pointwise() || g.rows() == 0 || !is_vectorized(op) ||
      g.k % kVector != 0 || !pointwise::has_known_stages(op) ||
      (hardware.is_hopper() && g.c * g.k > kMostProductsOnHopper * (g.c + g.k)))
    return {};
  if (op.gram && g.c <= pointwise::Gram::kWide) return {pointwise::gram_kernel(op, hardware)};
  if (op.kind == core::OpKind::kWeightGrad || op.kind == core::OpKind::kProducts)
    return {pointwise::products_kernel(op, hardware)};
  Kernels kernels;
  for (const int warps_across : {4, 2, 1}) {
    const pointwise::Convolution conv = pointwise::lay_out_convolution(op, warps_across, hardware);
    const bool too_wide = warps_across > 1 && 2 * conv.columns <= conv.tile_columns;
    if (!too_wide && (warps_across == 4 || conv.column_tiles <= 5))
      kernels.push_back(pointwise::convolution_kernel(op, conv));
  }
  return kernels;
}

}  // namespace twinfuse::native
