#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/numeric.hpp"
#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Geometry;
using core::Op;
using core::OpKind;
using testing::ElementsAre;
using testing::IsNan;

Geometry padded(Geometry g, int pad) {
  g.pad_top = g.pad_bottom = g.pad_left = g.pad_right = pad;
  return g;
}

std::vector<Geometry> geometries() {
  return {
      {},
      {.n = 5, .c = 7, .k = 3},
      padded({.n = 2, .h = 6, .w = 5, .c = 1, .k = 4, .r = 3, .s = 3}, 1),
      padded({.n = 3, .h = 9, .w = 7, .c = 5, .k = 6, .r = 3, .s = 3, .stride_h = 2, .stride_w = 2}, 1),
      {.n = 2, .h = 8, .w = 8, .c = 3, .k = 2, .stride_h = 2, .stride_w = 3},
      {.n = 2, .h = 3, .w = 9, .c = 2, .k = 3, .s = 7, .pad_left = 3, .pad_right = 3},
      {.h = 5, .w = 6, .c = 2, .k = 2, .r = 2, .s = 3, .pad_top = 3, .pad_bottom = 1, .pad_right = 4},
      padded({.n = 2, .h = 7, .w = 9, .c = 3, .k = 2, .r = 3, .s = 3, .dilation_h = 2, .dilation_w = 3}, 2),
      padded({.n = 2, .h = 7, .w = 7, .c = 6, .k = 9, .r = 3, .s = 3, .stride_h = 2, .groups = 3}, 1),
      padded({.n = 2, .h = 5, .w = 5, .c = 4, .k = 4, .r = 3, .s = 3, .groups = 4}, 1),
      padded({.h = 2, .w = 2, .c = 2, .k = 2, .r = 5, .s = 5}, 2),
      // Several tiles in each of several tasks.
      padded({.n = 3, .h = 51, .w = 47, .c = 40, .k = 2, .r = 3, .s = 3}, 1),
      padded({.n = 70, .h = 23, .w = 23, .c = 2, .k = 4, .r = 2, .s = 2, .groups = 2}, 1),
  };
}

// The definitions of y, dw and dx, one product at a time.
Tensors naive(const Geometry& g, const Values& x, const Values& weights, const Values& dy) {
  Values y(dy.size()), dw(weights.size()), dx(x.size());
  const std::int64_t channels = g.c / g.groups, taps = std::int64_t{g.r} * g.s;
  for (std::int64_t out = 0; out < std::ssize(y); ++out) {
    const std::int64_t k = out % g.k, q = out / g.k % g.q(), p = out / g.k / g.q() % g.p();
    const std::int64_t n = out / g.k / g.q() / g.p(), group = k / (g.k / g.groups);
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const std::int64_t h = p * g.stride_h + tap / g.s * g.dilation_h - g.pad_top;
      const std::int64_t w = q * g.stride_w + tap % g.s * g.dilation_w - g.pad_left;
      if (h < 0 || h >= g.h || w < 0 || w >= g.w) continue;
      for (std::int64_t c = 0; c < channels; ++c) {
        const std::int64_t in = ((n * g.h + h) * g.w + w) * g.c + group * channels + c;
        const std::int64_t weight = (k * taps + tap) * channels + c;
        y[out] += x[in] * weights[weight];
        dw[weight] += x[in] * dy[out];
        dx[in] += weights[weight] * dy[out];
      }
    }
  }
  return {{kY, y}, {kDw, dw}, {kDx, dx}};
}

Values rounded(Values values, DType dtype) {
  for (double& value : values) value = core::round_to(dtype, value);
  return values;
}

TEST(ReferenceConvolution, MatchesTheDefinitionExactly) {
  for (const Geometry& g : geometries()) {
    Tensors in = make_inputs({.kind = OpKind::kConvForward, .shape = g}, small_integers);
    in[kDy] = small_integers(g.output_rows() * g.k, 99);
    Tensors expected = naive(g, in[kX], in[kW], in[kDy]);
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
      for (const auto& [kind, port] :
           {std::pair{OpKind::kConvForward, kY}, {OpKind::kWeightGrad, kDw}, {OpKind::kDataGrad, kDx}}) {
        const Op op{.kind = kind, .shape = g, .dtype = dtype};
        EXPECT_EQ(run(op, in)[port], rounded(expected[port], dtype)) << core::describe(op);
      }
    }
  }
}

TEST(ReferenceConvolution, TheOracleComputesInF64) {
  const Op op{.kind = OpKind::kConvForward, .shape = {.c = 2}};
  const double near_one = 1 + 0x1p-13, other = 1 + 0x1p-14;
  const Tensors in{{kX, {near_one, other}}, {kW, {near_one, -other}}};
  const double exact = near_one * near_one - other * other;
  EXPECT_THAT(run(op, in, Engine::kOracle)[kY], ElementsAre(exact));
  EXPECT_THAT(run(op, in)[kY], ElementsAre(testing::Ne(exact)));
}

TEST(ReferenceConvolution, PadsAfterThePrologue) {
  const Geometry shape{.w = 3, .s = 3, .pad_left = 1, .pad_right = 1};
  // The prologue gives 7, 0, 9.
  const Tensors in{{kX, {1, -4, 2}}, {kScale, {2}}, {kBias, {5}}, {kW, {1, 10, 100}}, {kDy, {1, 2, 3}}};
  EXPECT_THAT(run({.kind = OpKind::kConvForward,
                   .shape = shape,
                   .prologue = {.affine = true, .activation = core::kRelu}},
                  in)[kY],
              ElementsAre(70, 907, 90));
  EXPECT_THAT(run({.kind = OpKind::kWeightGrad,
                   .shape = shape,
                   .prologue = {.affine = true, .activation = core::kRelu}},
                  in)[kDw],
              ElementsAre(14, 34, 18));
}

TEST(ReferenceConvolution, RoundsThePrologue) {
  const Op op{.kind = OpKind::kConvForward,
              .shape = {.c = 2},
              .dtype = DType::kF16,
              .half_scale = true,
              .prologue = {.affine = true, .activation = core::kRelu}};
  const Tensors in{{kX, {2048, 2048}}, {kScale, {1, 1}}, {kBias, {1, 0}}, {kW, {1, -1}}};
  for (const Engine engine : {Engine::kBackend, Engine::kOracle})
    EXPECT_THAT(run(op, in, engine)[kY], ElementsAre(0));
}

TEST(ReferenceConvolution, TakesMomentsOfTheRoundedOutput) {
  Op op{.kind = OpKind::kConvForward,
        .shape = {.n = 2, .c = 2},
        .dtype = DType::kBF16,
        .epilogue = {.moments = core::Moments::kCentred}};
  const Tensors in{{kX, {256, 1, 2, 0}}, {kW, {1, 1}}};
  Tensors out = run(op, in);
  EXPECT_THAT(out[kY], ElementsAre(256, 2));
  EXPECT_THAT(out[kMoment1], ElementsAre(129));
  EXPECT_THAT(out[kMoment2], ElementsAre(2 * 127 * 127));
  op.epilogue.moments = core::Moments::kRaw;
  out = run(op, in);
  EXPECT_THAT(out[kMoment1], ElementsAre(258));
  EXPECT_THAT(out[kMoment2], ElementsAre(256 * 256 + 4));
}

TEST(ReferenceConvolution, AddsToTheDataGradient) {
  const Op op{.kind = OpKind::kDataGrad, .shape = {.w = 3, .stride_w = 2}, .epilogue = {.accumulate = true}};
  EXPECT_THAT(run(op, {{kW, {2}}, {kDy, {1, 2}}, {kDx, {10, 20, 30}}})[kDx], ElementsAre(12, 20, 34));
}

TEST(ReferenceConvolution, FusedBnSumsEqualTheSeparateOps) {
  const Geometry shape = padded({.n = 2, .h = 5, .w = 4, .c = 3, .k = 2, .r = 3, .s = 3}, 1);
  const DType dtype = DType::kF16;
  const Op op{.kind = OpKind::kDataGrad,
              .shape = shape,
              .dtype = dtype,
              .epilogue = {.activation = core::gated_relu(core::Gate::kRecompute), .bn_sums = true}};
  const Tensors in = make_inputs(op, noise);
  Tensors separate = run({.kind = OpKind::kDataGrad, .shape = shape, .dtype = dtype}, in);
  separate[kDy] = separate[kDx];
  separate = run({.kind = OpKind::kActivationGrad,
                  .shape = shape.input(),
                  .dtype = dtype,
                  .epilogue = {.activation = core::gated_relu(op.gate())}},
                 separate);
  separate[kDy] = separate[kDx];
  separate = run({.kind = OpKind::kBnSums, .shape = shape.input(), .dtype = dtype}, separate);
  Tensors fused = run(op, in);
  for (const core::Port port : {kDx, kDGamma, kDBeta, kCoefDy, kCoefX, kCoefBias}) {
    EXPECT_EQ(fused[port], separate[port]) << core::name(port);
  }
}

TEST(ReferenceConvolution, SpreadsNonFiniteValuesOnlyWhereTheyReach) {
  const Geometry shape{.w = 4, .s = 2, .stride_w = 2};
  const Tensors in{{kX, {kNan, 1, 2, 3}}, {kW, {1, 2}}, {kDy, {1, kInf}}};
  EXPECT_THAT(run({.kind = OpKind::kConvForward, .shape = shape}, in)[kY], ElementsAre(IsNan(), 8));
  EXPECT_THAT(run({.kind = OpKind::kWeightGrad, .shape = shape}, in)[kDw], ElementsAre(IsNan(), kInf));
  EXPECT_THAT(run({.kind = OpKind::kDataGrad, .shape = shape}, in)[kDx], ElementsAre(1, 2, kInf, kInf));
}

}  // namespace
}  // namespace twinfuse::reference
