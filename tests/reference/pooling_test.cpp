#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::OpKind;
using testing::ElementsAre;
using testing::IsNan;

// Windows of 3 over [pad, a, b, c, d].
constexpr core::Geometry kLine{.w = 4, .s = 3, .stride_w = 2, .pad_left = 1};

TEST(ReferenceMaxPool, FindsTheMaximumOfEachChannel) {
  const core::Geometry shape{.h = 2, .w = 3, .c = 2, .k = 2, .r = 2, .s = 2};
  Tensors out = run({.kind = OpKind::kMaxPool, .shape = shape}, {{kX, {1, 9, 2, 0, 3, 0, 4, 0, 7, 0, 5, 8}}});
  EXPECT_THAT(out[kY], ElementsAre(7, 9, 7, 8));
  EXPECT_THAT(out[kArgmax], ElementsAre(3, 0, 2, 3));
  out[kDy] = {1, 2, 4, 8};
  EXPECT_THAT(run({.kind = OpKind::kMaxPoolGrad, .shape = shape}, out)[kDx],
              ElementsAre(0, 2, 0, 0, 0, 0, 0, 0, 5, 0, 0, 8));
}

TEST(ReferenceMaxPool, TakesTheFirstMaximumAndNeverPadding) {
  Tensors out = run({.kind = OpKind::kMaxPool, .shape = kLine}, {{kX, {-kInf, -kInf, -2, -2}}});
  EXPECT_THAT(out[kY], ElementsAre(-kInf, -2));
  EXPECT_THAT(out[kArgmax], ElementsAre(1, 1));
}

TEST(ReferenceMaxPool, TakesTheLastNan) {
  Tensors out = run({.kind = OpKind::kMaxPool, .shape = kLine}, {{kX, {1, kNan, kNan, 9}}});
  EXPECT_THAT(out[kY], ElementsAre(IsNan(), IsNan()));
  EXPECT_THAT(out[kArgmax], ElementsAre(2, 1));
}

TEST(ReferenceMaxPool, GivesNoGradientForAnArgmaxOutsideTheImageOrWindow) {
  for (const double past_the_window : {3, 255}) {
    EXPECT_THAT(run({.kind = OpKind::kMaxPoolGrad, .shape = kLine},
                    {{kDy, {1, 2}}, {kArgmax, {0, past_the_window}}})[kDx],
                ElementsAre(0, 0, 0, 0));
  }
}

TEST(ReferenceAvgPool, AveragesEachImageAndChannel) {
  const core::Geometry shape{.n = 2, .h = 2, .c = 2};
  const Tensors in{{kX, {1, 2, 3, 6, 10, 20, 30, 60}}, {kDy, {2, 4, 6, 8}}};
  EXPECT_THAT(run({.kind = OpKind::kAvgPool, .shape = shape}, in)[kY], ElementsAre(2, 4, 20, 40));
  EXPECT_THAT(run({.kind = OpKind::kAvgPoolGrad, .shape = shape}, in)[kDx],
              ElementsAre(1, 2, 1, 2, 3, 4, 3, 4));
}

}  // namespace
}  // namespace twinfuse::reference
