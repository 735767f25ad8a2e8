#include <gtest/gtest.h>

#include <array>

#include "native/conv/halo/layout.hpp"
#include "native/conv/sm90/halo/layout.hpp"
#include "ops/op_name.hpp"

namespace twinfuse::test {
namespace {

using core::Geometry;
using core::OpKind;

Geometry square(std::int64_t n, std::int64_t side, std::int64_t c, int groups, int dilation) {
  Geometry g{.n = n, .h = side, .w = side, .c = c, .k = c};
  g.groups = groups;
  g.r = g.s = 3;
  g.dilation_h = g.dilation_w = g.pad_top = g.pad_bottom = g.pad_left = g.pad_right = dilation;
  return g;
}

TEST(HaloLayout, FitsSharedMemoryAndTheGrid) {
  int found = 0;
  for (const gpu::Hardware hardware :
       {gpu::Hardware{90, 132, 228 << 10, 227 << 10}, gpu::Hardware{86, 82, 100 << 10, 99 << 10}}) {
    for (const Geometry& g :
         {square(256, 56, 144, 144, 1), square(1, 1000, 64, 1, 2), square(2048, 1, 64, 1, 32),
          square(1024, 1, 128, 128, 32), square(1, 2, 1 << 22, 1 << 16, 1)}) {
      for (const OpKind kind : {OpKind::kConvForward, OpKind::kDataGrad, OpKind::kWeightGrad}) {
        const core::Op op{kind, g, DType::kF16};
        const auto layout = native::halo::lay_out(op, 2, hardware);
        if (!layout) continue;
        ++found;
        SCOPED_TRACE(core::describe(op));
        EXPECT_LE(std::int64_t{layout->places_at} * 16, layout->shared_bytes);
        EXPECT_LE(layout->shared_bytes, hardware.block_shared_bytes);
        EXPECT_LT(layout->slabs, 1 << 16);
      }
    }
  }
  EXPECT_GE(found, 9);
}

void expect_to_fit(const core::Op& op, const native::hopper_halo::Layout& layout, bool has_norm_x) {
  SCOPED_TRACE(core::describe(op));
  const int beside_stages = 2 * layout.target.bytes + (layout.shares_source ? 2 : 1) * layout.filter_bytes +
                            (has_norm_x ? layout.source.bytes : 0);
  EXPECT_LE(layout.stages * layout.stage_bytes + (op.kind == OpKind::kWeightGrad ? 0 : beside_stages),
            native::hopper_halo::kMemory);
  EXPECT_GE(layout.stages, 2);
  EXPECT_EQ(layout.tap_count, 9);
  // No product reads beyond its tile.
  const int read = (layout.width / 8 - 1) * layout.group_rows + 8;
  for (int i = 0; i < layout.tap_count; ++i)
    EXPECT_LE((layout.taps[i].offset + read) * native::kPanelRowBytes, layout.source.bytes);
  const core::Geometry target = op.kind == OpKind::kConvForward ? op.shape.output() : op.shape;
  EXPECT_GE(std::int64_t{layout.tiles} * layout.phase_count * layout.tile_images.value() * layout.tile_rows *
                layout.tile_columns,
            target.rows());
}

TEST(HopperHaloLayout, FitsSharedMemoryAndCoversTheImage) {
  using native::hopper_halo::Change;
  for (int i = 0; i < 4 * 2 * 3 * 9; ++i) {
    constexpr std::array kSides{2, 3, 7, 8, 14, 29, 56, 257, 1000};
    constexpr std::array kKinds{OpKind::kConvForward, OpKind::kDataGrad, OpKind::kWeightGrad};
    core::Op op{kKinds.at(i / 8 % 3), square(1 + i % 37, kSides.at(i / 24), 16 << (i % 4 * 2), 1, 1),
                DType::kF16};
    op.shape.stride_h = op.shape.stride_w = 1 + i / 4 % 2;
    for (const Change change :
         {Change::kNone, op.kind == OpKind::kDataGrad ? Change::kNormGradient : Change::kNorm}) {
      const auto layouts = native::hopper_halo::lay_out(op, change, 132);
      EXPECT_FALSE(layouts.empty()) << core::describe(op);
      for (const auto& layout : layouts) expect_to_fit(op, layout, change == Change::kNormGradient);
    }
  }
}

}  // namespace
}  // namespace twinfuse::test
