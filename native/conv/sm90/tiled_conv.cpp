#include "native/conv/sm90/tiled_conv.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace twinfuse::native {
namespace {

using core::Geometry;
using core::Op;
using core::OpKind;
using enum core::Port;

// The forward convolution of dy that a data gradient without a stride is.
Geometry transposed(const Geometry& g) {
  Geometry result = g;
  result.h = g.p();
  result.w = g.q();
  std::swap(result.c, result.k);
  result.pad_top = (g.r - 1) * g.dilation_h - g.pad_top;
  result.pad_bottom = (g.r - 1) * g.dilation_h - g.pad_bottom;
  result.pad_left = (g.s - 1) * g.dilation_w - g.pad_left;
  result.pad_right = (g.s - 1) * g.dilation_w - g.pad_right;
  return result;
}

bool suits(const Op& op) {
  const Geometry& g = op.shape;
  const bool forward = op.kind == OpKind::kConvForward;
  const bool takes_prologue =
      forward && g.is_pointwise() && op.moments() != core::Moments::kNone && !op.half_scale;
  if ((op.prologue.affine && !takes_prologue) || op.epilogue.spread > 0) return false;
  if (op.has_mask() && (op.gate() != core::Gate::kBits || (forward ? g.k : g.c) % 32 != 0)) return false;
  const bool takes_factor = op.factor() == core::Factor::kImage &&
                            (forward || (op.epilogue.corrected && op.activation().is_relu_or_none()));
  if (op.activation().has_input() || (op.factor() != core::Factor::kNone && !takes_factor)) return false;
  if (forward) return can_map_windows(g);
  if (!op.activation().is_relu_or_none() && !op.epilogue.bn_sums) return false;
  return op.kind == OpKind::kDataGrad && g.stride_h == 1 && g.stride_w == 1 && can_map_windows(transposed(g));
}

// A general activation's registers do not fit beside a wide tile's sums, nor does a second set of sums.
bool needs_narrow_tiles(const Op& op) {
  return (!op.activation().is_relu_or_none() && op.epilogue.bn_sums) ||
         op.prologue.factor != core::Factor::kNone;
}

// All but the pointers.
TiledConv lay_out(const Op& op, int tile_columns, bool resident, int multiprocessors) {
  const bool forward = op.kind == OpKind::kConvForward;
  TiledConv conv{};
  const Geometry& g = conv.shape = forward ? op.shape : transposed(op.shape);
  conv.rows = static_cast<int>(g.output_rows());
  conv.columns = static_cast<int>(g.k);
  conv.height = static_cast<int>(g.p());
  conv.width = static_cast<int>(g.q());
  conv.pixels = Divisor(g.p() * g.q());
  conv.row_tiles = panels_for(conv.rows, kTileRows);
  conv.column_tiles = panels_for(conv.columns, tile_columns);
  conv.tile_columns = tile_columns;
  conv.row_shares = std::clamp(multiprocessors / conv.column_tiles, 1, conv.row_tiles);
  conv.panels = panels_for(g.c);
  conv.correction_panels = op.epilogue.corrected ? panels_for(g.k) : 0;
  conv.pointwise = g.is_pointwise();
  conv.adds = op.epilogue.accumulate || op.epilogue.residual != core::Residual::kNone;
  // A narrowing convolution follows a widening one, whose last rows are still in the L2 cache.
  conv.reversed = forward && conv.pointwise && g.c > g.k;
  const int result_bytes = 2 * (conv.adds && op.epilogue.bn_sums ? 2 : 1) * kTileRows * tile_columns * 2;
  const std::int64_t filter_panels = std::int64_t{g.r} * g.s * conv.panels + conv.correction_panels;
  conv.resident_bytes = resident ? static_cast<int>(std::min<std::int64_t>(
                                       filter_panels * tile_columns * kPanelRowBytes, kTileMemory))
                                 : 0;
  conv.stage_bytes = (kTileRows + (resident ? 0 : tile_columns)) * kPanelRowBytes;
  conv.stages = std::min((kTileMemory - result_bytes - conv.resident_bytes) / conv.stage_bytes, kMostStages);
  return conv;
}

void run(TiledConv conv, const Launch& launch, const Producer& tail) {
  const Op& op = launch.op;
  const core::Args& args = launch.args;
  const bool forward = op.kind == OpKind::kConvForward;
  conv.launch = launch;
  conv.tail = tail;
  const auto like_output = [&](core::Port port) {
    return map_matrix({launch, port}, conv.rows, conv.columns, kTileRows);
  };
  const Pitched input = forward ? Pitched(launch, kX, tail) : Pitched(launch, kDy);
  conv.input = conv.pointwise ? map_matrix(input, conv.rows, conv.shape.c, kTileRows)
                              : map_windows(input, conv.shape, kTileRows);
  conv.filter = map_filter(args[kW], op.shape.k, op.shape.r * op.shape.s, op.shape.c,
                           forward ? conv.tile_columns : kPanel);
  conv.output = like_output(forward ? kY : kDx);
  if (conv.adds) conv.addend = forward ? like_output(kZ) : conv.output;
  if (op.epilogue.bn_sums) conv.x = like_output(kX);
  if (op.epilogue.corrected) {
    conv.z = map_matrix({launch, kZ, tail}, conv.rows, conv.columns, kTileRows);
    conv.correction = map_filter(args[kCorrection], conv.columns, 1, conv.columns, conv.tile_columns);
  }
  launch_tiled_conv(conv);
  finish_convolution_sums(launch, conv.row_shares);
}

}  // namespace

Kernels tiled_conv_kernels(const Op& whole, const gpu::Hardware& hardware) {
  // With fewer, a filter that stays in shared memory leaves too little of the input in flight.
  constexpr int kFewestStages = 4;
  Kernels kernels;
  const Members members(whole);
  const Op op = members.first();
  const bool has_tail = whole.attached.tail != core::Made::kNo, forward = op.kind == OpKind::kConvForward;
  const bool takes_tail =
      op.shape.is_pointwise() && (forward ? op.moments() == core::Moments::kNone : op.epilogue.corrected);
  if (whole.is_pair() || whole.attached.bn_apply != core::Made::kNo || (has_tail && !takes_tail) ||
      !suits(op))
    return kernels;
  for (const int tile_columns : {2 * kPanel, kPanel}) {
    for (const bool resident : {true, false}) {
      if (tile_columns > kPanel && needs_narrow_tiles(op)) continue;
      const TiledConv conv = lay_out(op, tile_columns, resident, hardware.multiprocessors);
      if ((tile_columns > kPanel && conv.columns <= kPanel) || (resident && conv.stages < kFewestStages))
        continue;
      // All of a tile's panels change before its first product.
      if ((has_tail || op.prologue.affine) && panels_for(op.shape.c) > conv.stages) continue;
      kernels.push_back({core::text("tiled convolution kernel, ", resident ? "resident filter, " : "",
                                    kTileRows, " x ", tile_columns),
                         convolution_sum_bytes(op, conv.row_shares), [=](const Launch& launch) {
                           run(conv, members.first(launch), members.tail(launch));
                         }});
    }
  }
  return kernels;
}

}  // namespace twinfuse::native
