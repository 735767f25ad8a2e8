#include "native/conv/pointwise/offer.hpp"

#include <algorithm>
#include <bit>
#include <optional>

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

int depth_of(const Op& op) {
  return static_cast<int>(op.kind == OpKind::kConvForward ? op.shape.c : op.shape.k);
}

int columns_of(const Op& op) {
  return static_cast<int>(op.kind == OpKind::kConvForward ? op.shape.k : op.shape.c);
}

// With no more than that many blocks, if the columns allow.
Convolution lay_out_tiles(const Op& op, int tile_rows, int tile_columns, int blocks) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == OpKind::kConvForward;
  Convolution conv{.rows = static_cast<int>(g.rows()),
                   .columns = columns_of(op),
                   .pixels = Divisor(g.h * g.w),
                   .tile_rows = tile_rows,
                   .tile_columns = tile_columns,
                   .reversed = forward && g.c > g.k};
  conv.row_tiles = ceil_div(conv.rows, conv.tile_rows);
  conv.column_tiles = ceil_div(conv.columns, conv.tile_columns);
  conv.row_shares = std::clamp(blocks / conv.column_tiles, 1, conv.row_tiles);
  conv.row_step = (conv.reversed ? -1 : 1) * conv.row_shares * conv.tile_rows;
  return conv;
}

Convolution lay_out_convolution(const Op& op, int warps_across, const gpu::Hardware& hardware) {
  const int warps_down = kWarps / warps_across, rows = warps_down * Convolution::kWarpRows,
            columns = warps_across * Convolution::kWarpColumns;
  Convolution conv = lay_out_tiles(
      op, rows, columns,
      room_for_blocks(Convolution{.tile_rows = rows, .tile_columns = columns}.stage_bytes(), hardware));
  conv.warps_down = warps_down;
  conv.correction_steps = op.epilogue.corrected ? ceil_div(op.shape.c, kStepLength) : 0;
  conv.steps = conv.correction_steps + ceil_div(depth_of(op), kStepLength);
  conv.has_small_filter = conv.steps * conv.tile_columns * kStepLength <= kSmallFilter;
  return conv;
}

std::optional<Resident> resident_shape(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  const Resident shape{std::max(static_cast<int>(std::bit_ceil(1U * depth_of(op))), Resident::kShallowest),
                       op.epilogue.bn_sums};
  const bool suits = shape.gates
                         ? shape.depth == Resident::kDeepest && op.gate() == Gate::kRecompute &&
                               core::has_only<&E::activation, &E::bn_sums, &Op::slices>(op)
                         : shape.depth <= Resident::kDeepest &&
                               core::has_only<&P::affine, &P::activation, &E::moments, &Op::slices>(op);
  return suits ? std::optional(shape) : std::nullopt;
}

Convolution lay_out_resident(const Op& op, Resident shape, const gpu::Hardware& hardware) {
  const int splits = shape.is_split() ? 2 : 1, all = Resident::kThreads / 32 / splits;
  const int warps = ceil_div(columns_of(op), shape.warp_columns()),
            across = ceil_div(warps, ceil_div(warps, all));
  Convolution conv =
      lay_out_tiles(op, shape.tile_rows(), across * shape.warp_columns(), hardware.multiprocessors);
  conv.warps_down = splits * std::min(all / across, shape.tile_rows() / Resident::kWarpRows);
  return conv;
}

Kernel convolution_kernel(const Op& op, const Convolution& layout, std::optional<Resident> resident = {}) {
  const int summers = layout.row_shares * layout.warps_down;
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == OpKind::kConvForward;
  const std::size_t sum_bytes = core::aligned(convolution_sum_bytes(op, summers));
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
      conv.filter =
          resident ? Matrix(args[kW], g.c) : Matrix(core::advance(launch.workspace, sum_bytes), g.k);
      conv.correction = {args[kCorrection], g.c};
      conv.result = {args[kDx], g.c, slices.dx};
      if (launch.op.epilogue.accumulate) conv.addend = conv.result;
      conv.x = {args[kX], g.c, slices.x};
      if (!resident) launch_transpose(launch, conv.filter.data);
    }
    resident ? launch_resident(*resident, conv, launch) : launch_convolution(conv, launch);
    finish_convolution_sums(launch, summers);
  };
  return {core::text("pointwise kernel, ", resident ? "resident filter, " : "", layout.tile_rows, " x ",
                     layout.tile_columns),
          sum_bytes + (forward || resident ? 0 : size_of(op.dtype) * g.c * g.k), run};
}

Kernel products_kernel(const Op& op, Products::Shape shape, bool x_is_left, const gpu::Hardware& hardware) {
  const core::Geometry& g = op.shape;
  const Products::Block block = Products::block(shape);
  const bool sums = op.kind == OpKind::kProducts;
  Products layout{.shape = shape,
                  .rows = static_cast<int>(g.rows()),
                  .steps = ceil_div(g.rows(), kStepLength),
                  .left_tiles = ceil_div(x_is_left ? g.c : g.k, block.left),
                  .right_tiles = ceil_div(x_is_left ? g.k : g.c, block.right),
                  .x_is_left = x_is_left};
  layout.left_packs = block.warp_left / kVector *
                      ceil_div(ceil_div(x_is_left ? g.c : g.k, block.warp_left), layout.left_tiles);
  const int room = hardware.multiprocessors * block.resident() / (layout.left_tiles * layout.right_tiles);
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
  return {core::text("pointwise products kernel, ", block.left, x_is_left ? " of x by " : " of dy by ",
                     block.right),
          sizeof(float) * layout.parts * g.k * (g.c + 1), run};
}

Kernels weight_gradient_kernels(const Op& op, const gpu::Hardware& hardware) {
  constexpr Products::Block kTall = Products::block(Products::kTall),
                            kFlat = Products::block(Products::kFlat),
                            kLarge = Products::block(Products::kLarge);
  const core::Geometry& g = op.shape;
  const bool is_flat = g.c <= kFlat.left && g.k > kTall.right;
  Kernels kernels{products_kernel(op, is_flat ? Products::kFlat : Products::kTall, true, hardware)};
  // Without tuning the first wins. A prologue is cheaper on the left.
  if (g.c < g.k)
    kernels.insert(op.prologue.affine ? kernels.end() : kernels.begin(),
                   products_kernel(op, Products::kTall, false, hardware));
  if (2 * std::min(g.c, g.k) > kLarge.left && 2 * std::max(g.c, g.k) > kLarge.right)
    kernels.push_back(products_kernel(op, Products::kLarge, g.c <= g.k, hardware));
  return kernels;
}

Kernel gram_kernel(const Gram& layout) {
  const auto run = [=](const Launch& launch) {
    Gram gram = layout;
    gram.x = {launch.args[kX], launch.op.shape.c, launch.op.slices.x};
    gram.one_launch = layout.one_launch && gpu::has_whole_gpu(launch.stream);
    launch_gram_matrix(gram, launch);
  };
  return {layout.one_launch ? "pointwise Gram kernel in one launch" : "pointwise Gram kernel",
          4 * sizeof(float) * layout.blocks * Gram::teams(layout.width) * Gram::part_quads(layout.width),
          run};
}

Kernels gram_kernels(const core::Geometry& g, const gpu::Hardware& hardware) {
  Gram layout{.width = g.c <= Gram::kNarrow ? Gram::kNarrow : Gram::kWide,
              .rows = static_cast<int>(g.rows())};
  layout.steps = ceil_div(g.rows(), Gram::stage_rows(layout.width));
  layout.blocks = std::clamp(layout.steps / kFewestSteps, 1, hardware.multiprocessors);
  Kernels kernels{gram_kernel(layout)};
  // With fewer blocks, each would have to add up too much.
  const int blocks = std::min(hardware.multiprocessors, Gram::kMostBlocksInOneLaunch);
  if (layout.width == Gram::kWide && layout.blocks >= blocks) {
    layout.blocks = blocks;
    layout.one_launch = true;
    kernels.push_back(gram_kernel(layout));
  }
  return kernels;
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
  if (op.gram && g.c <= pointwise::Gram::kWide) return pointwise::gram_kernels(g, hardware);
  if (op.kind == core::OpKind::kProducts)
    return {pointwise::products_kernel(op, pointwise::Products::kTall, false, hardware)};
  if (op.kind == core::OpKind::kWeightGrad) return pointwise::weight_gradient_kernels(op, hardware);
  Kernels kernels;
  for (const int warps_across : {4, 2, 1}) {
    const pointwise::Convolution conv = pointwise::lay_out_convolution(op, warps_across, hardware);
    const bool too_wide = warps_across > 1 && 2 * conv.columns <= conv.tile_columns;
    if (!too_wide && (warps_across == 4 || conv.column_tiles <= 5))
      kernels.push_back(pointwise::convolution_kernel(op, conv));
  }
  if (const auto shape = pointwise::resident_shape(op))
    kernels.push_back(
        pointwise::convolution_kernel(op, pointwise::lay_out_resident(op, *shape, hardware), shape));
  return kernels;
}

}  // namespace twinfuse::native
