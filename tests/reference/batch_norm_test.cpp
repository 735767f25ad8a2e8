#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "base/numeric.hpp"
#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Moments;
using core::Op;
using core::OpKind;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::IsNan;
using testing::Pointwise;

Tensors one_to_four() {
  return {{kX, {1, 2, 3, 4}}, {kGamma, {3}}, {kBeta, {1}}, {kRunningMean, {0}}, {kRunningVar, {1}}};
}

// The variance of 1, 2, 3, 4 is 1.25, so this makes invstd 0.5.
constexpr double kEps = 2.75;

TEST(ReferenceStats, TakesCentredAndRawMoments) {
  const Tensors in{{kX, {1, 10, 2, 10, 3, 10, 4, 10}}};
  Op op{.kind = OpKind::kStats,
        .shape = {.n = 4, .c = 2},
        .dtype = DType::kF16,
        .epilogue = {.moments = Moments::kCentred}};
  EXPECT_THAT(run(op, in)[kMoment1], ElementsAre(2.5, 10));
  EXPECT_THAT(run(op, in)[kMoment2], ElementsAre(5, 0));
  op.epilogue.moments = Moments::kRaw;
  EXPECT_THAT(run(op, in)[kMoment1], ElementsAre(10, 40));
  EXPECT_THAT(run(op, in)[kMoment2], ElementsAre(30, 400));
}

TEST(ReferenceFinalize, NormalizesWithTheBiasedVarianceAndTracksTheUnbiased) {
  for (const Moments moments : {Moments::kCentred, Moments::kRaw}) {
    const Tensors in =
        run({.kind = OpKind::kStats, .shape = {.n = 4}, .epilogue = {.moments = moments}}, one_to_four());
    Tensors out = run({.kind = OpKind::kFinalize,
                       .shape = {.n = 4},
                       .eps = kEps,
                       .momentum = 0.1,
                       .prologue = {.moments = moments}},
                      in);
    EXPECT_THAT(out[kMean], ElementsAre(2.5));
    EXPECT_THAT(out[kInvStd], ElementsAre(0.5));
    EXPECT_THAT(out[kScale], ElementsAre(1.5));
    EXPECT_THAT(out[kBias], ElementsAre(-2.75));
    EXPECT_THAT(out[kRunningMean], ElementsAre(0.25));
    EXPECT_THAT(out[kRunningVar], ElementsAre(DoubleNear(1.0666667, 1e-7)));
  }
}

TEST(ReferenceFinalize, ClampsANegativeRawVarianceButKeepsNan) {
  const Op op{.kind = OpKind::kFinalize,
              .shape = {.n = 4, .c = 2},
              .eps = 0.25,
              .prologue = {.moments = Moments::kRaw}};
  Tensors in = make_inputs(op, small_integers);
  in[kMoment1] = {8, 8};
  in[kMoment2] = {15, kNan};
  EXPECT_THAT(run(op, in)[kInvStd], ElementsAre(2, IsNan()));
}

TEST(ReferenceFinalize, FrozenAndEvalReadTheRunningValues) {
  const Tensors in{{kGamma, {3}}, {kBeta, {1}}, {kRunningMean, {2}}, {kRunningVar, {15}}};
  Tensors frozen = run({.kind = OpKind::kFinalize, .mode = Mode::kFrozen, .eps = 1}, in);
  EXPECT_THAT(frozen[kMean], ElementsAre(2));
  EXPECT_THAT(frozen[kInvStd], ElementsAre(0.25));
  for (Tensors out : {frozen, run({.kind = OpKind::kFinalize, .mode = Mode::kEval, .eps = 1}, in)}) {
    EXPECT_THAT(out[kScale], ElementsAre(0.75));
    EXPECT_THAT(out[kBias], ElementsAre(-0.5));
  }
}

TEST(ReferenceFinalize, RoundsAHalfScale) {
  Tensors in = one_to_four();
  in[kMoment1] = {0};
  in[kMoment2] = {36};
  const Op op{.kind = OpKind::kFinalize,
              .shape = {.n = 4},
              .dtype = DType::kF16,
              .half_scale = true,
              .prologue = {.moments = Moments::kCentred}};
  in[kGamma] = {1};
  EXPECT_THAT(run(op, in)[kScale], ElementsAre(1365.0 / 4096));
}

TEST(ReferenceTail, AddsEachKindOfResidual) {
  const Tensors in{{kX, {1, 2, -3, 4}}, {kScale, {2, -1}}, {kBias, {1, 0}},
                   {kZ, {1, 5, 2, -1}}, {kZScale, {3, 2}}, {kZBias, {0, -1}}};
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    Op op{.kind = OpKind::kTail, .shape = {.n = 2, .c = 2}, .dtype = dtype};
    EXPECT_THAT(run(op, in)[kY], ElementsAre(3, -2, -5, -4));
    op.epilogue.residual = core::Residual::kPlain;
    EXPECT_THAT(run(op, in)[kY], ElementsAre(4, 3, -3, -5));
    op.epilogue.residual = core::Residual::kScaled;
    op.epilogue.activation = core::kRelu;
    EXPECT_THAT(run(op, in)[kY], ElementsAre(6, 7, 1, 0));
  }
}

TEST(ReferenceNorm, IsStatsFinalizeAndTail) {
  Tensors in = one_to_four();
  in[kZ] = {0, 0, 0, 1};
  Tensors out = run(
      {.kind = OpKind::kNorm,
       .shape = {.n = 4},
       .eps = kEps,
       .momentum = 0.1,
       .epilogue = {.residual = core::Residual::kPlain, .activation = core::gated_relu(core::Gate::kBits)}},
      in);
  EXPECT_THAT(out[kY], ElementsAre(0, 0.25, 1.75, 4.25));
  EXPECT_EQ(out[kMask][0], 0b1110);
  EXPECT_THAT(out[kRunningMean], ElementsAre(0.25));
  EXPECT_THAT(out[kRunningVar], ElementsAre(DoubleNear(1.0666667, 1e-7)));
}

TEST(ReferenceNorm, KeepsANanInItsChannel) {
  const Op op{.kind = OpKind::kNorm, .shape = {.n = 2, .c = 2}, .epilogue = {.activation = core::kRelu}};
  Tensors in = make_inputs(op, small_integers);
  in[kX] = {kNan, -1, 0, 1};
  in[kGamma] = {1, 1};
  in[kBeta] = {0, 0};
  EXPECT_THAT(run(op, in)[kY], ElementsAre(IsNan(), 0, IsNan(), 1));
}

TEST(ReferenceNorm, SurvivesALargeMeanInF32) {
  const core::Geometry shape{.n = 8, .h = 48, .w = 48, .c = 3};
  Tensors in{{kX, noise(shape.rows() * 3, 1)},
             {kDy, noise(shape.rows() * 3, 2)},
             {kGamma, {1, 1, 1}},
             {kBeta, {0, 0, 0}},
             {kRunningMean, {0, 0, 0}},
             {kRunningVar, {1, 1, 1}}};
  for (double& value : in[kX]) value = core::round_to(DType::kF32, value + 10000);
  const auto both_passes = [&](DType dtype) {
    return run({.kind = OpKind::kTailGrad, .shape = shape, .dtype = dtype},
               run({.kind = OpKind::kNorm, .shape = shape, .dtype = dtype, .eps = 1e-5}, in));
  };
  Tensors narrow = both_passes(DType::kF32), wide = both_passes(DType::kF64);
  EXPECT_THAT(narrow[kInvStd], testing::Each(DoubleNear(1, 0.03)));
  EXPECT_THAT(narrow[kY], Pointwise(DoubleNear(2e-3), wide[kY]));
  EXPECT_THAT(narrow[kDx], Pointwise(DoubleNear(1e-4), wide[kDx]));
}

// xhat is -1.5, -0.5, 0.5, 1.5, and gamma * invstd is 3.
Tensors backward_inputs() {
  return {{kX, {1, 2, 3, 4}}, {kDy, {4, 0, 0, 8}}, {kMean, {2.5}},
          {kInvStd, {1}},     {kGamma, {3}},       {kBeta, {0}}};
}

TEST(ReferenceTailGrad, GivesKnownValues) {
  Tensors out = run({.kind = OpKind::kTailGrad, .shape = {.n = 4}}, backward_inputs());
  EXPECT_THAT(out[kDBeta], ElementsAre(12));
  EXPECT_THAT(out[kDGamma], ElementsAre(6));
  EXPECT_THAT(out[kDx], ElementsAre(9.75, -6.75, -11.25, 8.25));
  out = run({.kind = OpKind::kTailGrad,
             .shape = {.n = 4},
             .mode = Mode::kFrozen,
             .prologue = {.activation = core::gated_relu(core::Gate::kRecompute), .fork = true}},
            backward_inputs());
  EXPECT_THAT(out[kDz], ElementsAre(0, 0, 0, 8));
  EXPECT_THAT(out[kDx], ElementsAre(0, 0, 0, 24));
}

TEST(ReferenceBnSums, GivesTheCoefficientsOfBnApply) {
  Tensors out = run({.kind = OpKind::kBnSums, .shape = {.n = 4}}, backward_inputs());
  EXPECT_THAT(out[kCoefDy], ElementsAre(3));
  EXPECT_THAT(out[kCoefX], ElementsAre(-4.5));
  EXPECT_THAT(out[kCoefBias], ElementsAre(2.25));
  EXPECT_THAT(run({.kind = OpKind::kBnApply, .shape = {.n = 4}}, out)[kDx],
              ElementsAre(9.75, -6.75, -11.25, 8.25));
}

TEST(ReferenceBnSums, SumsTheGatedGradient) {
  Tensors out = run({.kind = OpKind::kBnSums,
                     .shape = {.n = 4},
                     .mode = Mode::kFrozen,
                     .prologue = {.activation = core::gated_relu(core::Gate::kRecompute)}},
                    backward_inputs());
  EXPECT_THAT(out[kDBeta], ElementsAre(8));
  EXPECT_THAT(out[kDGamma], ElementsAre(12));
}

TEST(ReferencePointwise, AddsAndSums) {
  const core::Geometry shape{.n = 2, .c = 2};
  const Tensors in{{kX, {1, 2, 3, 4}}, {kY, {10, 20, 30, 40}}, {kDy, {1, 2, 3, 4}}, {kBeta, {5, -5}}};
  EXPECT_THAT(run({.kind = OpKind::kAdd, .shape = shape}, in)[kY], ElementsAre(11, 22, 33, 44));
  EXPECT_THAT(run({.kind = OpKind::kBias, .shape = shape}, in)[kY], ElementsAre(6, -3, 8, -1));
  EXPECT_THAT(run({.kind = OpKind::kBiasGrad, .shape = shape}, in)[kDBeta], ElementsAre(4, 6));
}

TEST(ReferencePointwise, SumsAChannelInF64) {
  EXPECT_THAT(run({.kind = OpKind::kBiasGrad, .shape = {.n = 3}}, {{kDy, {1e8, 1, -1e8}}})[kDBeta],
              ElementsAre(1));
}

}  // namespace
}  // namespace twinfuse::reference
