#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <numeric>

#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Gate;
using core::Geometry;
using core::Op;
using core::OpKind;
using core::Port;

constexpr DType kF64 = DType::kF64;
constexpr Geometry kPlain{.n = 2, .h = 3, .w = 2, .c = 3};

using Forward = std::function<Tensors(const Tensors&)>;

Forward forward_of(const Op& op) {
  return [op](const Tensors& in) { return run(op, in); };
}

// Runs the forward pass, and adds a random dy.
Tensors with_dy(const Forward& forward, const Tensors& in) {
  Tensors out = forward(in);
  out[kDy] = noise(std::ssize(out[kY]), 99);
  return out;
}

// Compares `gradient` with central differences of dot(y, dy) along `port`.
void expect_gradient(const Forward& forward, Tensors in, Port port, const Values& gradient) {
  constexpr double kStep = 1e-6;
  const Values dy = with_dy(forward, in)[kDy];
  const auto loss = [&](std::size_t i, double step) {
    Tensors moved = in;
    moved[port][i] += step;
    const Values y = forward(moved)[kY];
    return std::inner_product(y.begin(), y.end(), dy.begin(), 0.0);
  };
  Values expected(in[port].size());
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] = (loss(i, kStep) - loss(i, -kStep)) / (2 * kStep);
  EXPECT_THAT(expected, testing::Contains(testing::Ne(0)));
  EXPECT_THAT(gradient, testing::Pointwise(testing::DoubleNear(1e-7), expected))
      << "along " << core::name(port);
}

TEST(ReferenceGradient, Convolution) {
  const Geometry shape{.n = 2,
                       .h = 5,
                       .w = 4,
                       .c = 4,
                       .k = 6,
                       .r = 3,
                       .s = 2,
                       .stride_h = 2,
                       .pad_top = 1,
                       .pad_right = 2,
                       .dilation_w = 2,
                       .groups = 2};
  for (const bool prologue : {false, true}) {
    const Op op{.kind = OpKind::kConvForward,
                .shape = shape,
                .dtype = kF64,
                .prologue = {.affine = prologue, .activation = core::relu_if(prologue)}};
    const Forward forward = forward_of(op);
    const Tensors in = make_inputs(op, noise), out = with_dy(forward, in);
    expect_gradient(forward, in, kW,
                    run({.kind = OpKind::kWeightGrad,
                         .shape = shape,
                         .dtype = kF64,
                         .prologue = {.affine = prologue, .activation = core::relu_if(prologue)}},
                        out)[kDw]);
    if (prologue) continue;
    expect_gradient(forward, in, kX,
                    run({.kind = OpKind::kDataGrad, .shape = shape, .dtype = kF64}, out)[kDx]);
  }
}

TEST(ReferenceGradient, TrainingNormWithEachGate) {
  for (const Gate gate : {Gate::kNone, Gate::kRecompute, Gate::kBits, Gate::kLegacyWords}) {
    const bool fork = gate != Gate::kRecompute;
    const Op op{.kind = OpKind::kNorm,
                .shape = kPlain,
                .dtype = kF64,
                .eps = 1e-3,
                .epilogue = {.residual = fork ? core::Residual::kPlain : core::Residual::kNone,
                             .activation = core::gated_relu(gate)}};
    SCOPED_TRACE(core::describe(op));
    const Forward forward = forward_of(op);
    const Tensors in = make_inputs(op, noise);
    Tensors out = run({.kind = OpKind::kTailGrad,
                       .shape = kPlain,
                       .dtype = kF64,
                       .prologue = {.activation = core::gated_relu(gate), .fork = fork}},
                      with_dy(forward, in));
    expect_gradient(forward, in, kX, out[kDx]);
    expect_gradient(forward, in, kGamma, out[kDGamma]);
    expect_gradient(forward, in, kBeta, out[kDBeta]);
    if (fork) expect_gradient(forward, in, kZ, out[kDz]);
  }
}

TEST(ReferenceGradient, FrozenNorm) {
  const Op finalize{
      .kind = OpKind::kFinalize, .shape = kPlain, .dtype = kF64, .mode = Mode::kFrozen, .eps = 1e-3};
  const Forward forward = [&](const Tensors& in) {
    return run(
        {.kind = OpKind::kTail, .shape = kPlain, .dtype = kF64, .epilogue = {.activation = core::kRelu}},
        run(finalize, in));
  };
  Tensors in = make_inputs({.kind = OpKind::kNorm, .shape = kPlain}, noise);
  in[kRunningVar] = {0.5, 1, 3};
  Op backward{.kind = OpKind::kTailGrad,
              .shape = kPlain,
              .dtype = kF64,
              .mode = Mode::kFrozen,
              .prologue = {.activation = core::gated_relu(Gate::kRecompute)}};
  Tensors out = run(backward, with_dy(forward, in));
  backward.kind = OpKind::kBnSums;
  out = run(backward, out);
  expect_gradient(forward, in, kX, out[kDx]);
  expect_gradient(forward, in, kGamma, out[kDGamma]);
  expect_gradient(forward, in, kBeta, out[kDBeta]);
}

TEST(ReferenceGradient, NormFoldedIntoAConvolution) {
  const Geometry shape{.n = 2, .h = 3, .w = 2, .c = 3, .k = 2, .r = 2, .s = 2, .pad_left = 1};
  const Forward forward = [&](const Tensors& in) {
    Tensors out = run({.kind = OpKind::kStats,
                       .shape = kPlain,
                       .dtype = kF64,
                       .epilogue = {.moments = core::Moments::kCentred}},
                      in);
    out = run({.kind = OpKind::kFinalize,
               .shape = kPlain,
               .dtype = kF64,
               .eps = 1e-3,
               .prologue = {.moments = core::Moments::kCentred}},
              out);
    return run({.kind = OpKind::kConvForward,
                .shape = shape,
                .dtype = kF64,
                .prologue = {.affine = true, .activation = core::kRelu}},
               out);
  };
  Tensors in = make_inputs({.kind = OpKind::kNorm, .shape = kPlain}, noise);
  in[kW] = noise(shape.k * shape.r * shape.s * shape.c, 50);
  Tensors out = run({.kind = OpKind::kDataGrad,
                     .shape = shape,
                     .dtype = kF64,
                     .epilogue = {.activation = core::gated_relu(Gate::kRecompute), .bn_sums = true}},
                    with_dy(forward, in));
  out[kDy] = out[kDx];
  out = run({.kind = OpKind::kBnApply, .shape = kPlain, .dtype = kF64}, out);
  expect_gradient(forward, in, kX, out[kDx]);
  expect_gradient(forward, in, kGamma, out[kDGamma]);
  expect_gradient(forward, in, kBeta, out[kDBeta]);
}

void expect_pair(Op op, OpKind backward, Port port, Port gradient) {
  const Forward forward = forward_of(op);
  const Tensors in = make_inputs(op, noise);
  op.kind = backward;
  expect_gradient(forward, in, port, run(op, with_dy(forward, in))[gradient]);
}

TEST(ReferenceGradient, Bias) {
  expect_pair({.kind = OpKind::kBias, .shape = kPlain, .dtype = kF64}, OpKind::kBiasGrad, kBeta, kDBeta);
}

TEST(ReferenceGradient, MaxPool) {
  const Geometry shape{.n = 2,
                       .h = 5,
                       .w = 4,
                       .c = 2,
                       .k = 2,
                       .r = 3,
                       .s = 2,
                       .stride_h = 2,
                       .pad_top = 1,
                       .pad_bottom = 1,
                       .pad_left = 1};
  expect_pair({.kind = OpKind::kMaxPool, .shape = shape, .dtype = kF64}, OpKind::kMaxPoolGrad, kX, kDx);
}

TEST(ReferenceGradient, AvgPool) {
  expect_pair({.kind = OpKind::kAvgPool, .shape = kPlain, .dtype = kF64}, OpKind::kAvgPoolGrad, kX, kDx);
}

}  // namespace
}  // namespace twinfuse::reference
