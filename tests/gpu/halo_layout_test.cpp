#include <gtest/gtest.h>

#include "native/conv/halo/layout.hpp"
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

}  // namespace
}  // namespace twinfuse::test
