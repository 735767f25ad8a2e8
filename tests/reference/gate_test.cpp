#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/numeric.hpp"
#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Gate;
using core::Op;
using core::OpKind;
using testing::ElementsAre;

TEST(ReferenceGate, PacksBothMasks) {
  const Tensors in{{kY, {1, 0, -1, kNan, 0, 2, 3, 4, 5, 0}}};
  Op op{.kind = OpKind::kActivationMask,
        .shape = {.n = 2, .c = 5},
        .epilogue = {.activation = core::gated_relu(Gate::kBits)}};
  Values expected(16);
  expected[0] = 0b11101001;
  expected[1] = 0b01;
  EXPECT_EQ(run(op, in)[kMask], expected);

  op.set_activation(core::gated_relu(Gate::kLegacyWords));
  expected = Values(256);
  expected[0] = expected[2] = 0b10;  // Channel 4 of each row.
  expected[4] = expected[8] = 0b01;  // Channels 1 and 2 of the first.
  EXPECT_EQ(run(op, in)[kMask], expected);
}

TEST(ReferenceGate, BlocksAtZeroAndSelectsRatherThanMultiplies) {
  const Values y{0, -1, 2, kNan, 3};
  const Tensors in{{kY, y},       {kX, y},     {kDy, {kInf, kNan, kInf, 5, 6}}, {kMean, {0}}, {kInvStd, {1}},
                   {kGamma, {1}}, {kBeta, {0}}};
  for (const Gate gate : {Gate::kRecompute, Gate::kBits, Gate::kLegacyWords}) {
    const Op op{.kind = OpKind::kActivationGrad,
                .shape = {.n = 5},
                .epilogue = {.activation = core::gated_relu(gate)}};
    const Tensors masked = op.has_mask() ? run({.kind = OpKind::kActivationMask,
                                                .shape = op.shape,
                                                .epilogue = {.activation = core::gated_relu(gate)}},
                                               in)
                                         : in;
    EXPECT_THAT(run(op, masked)[kDx], ElementsAre(0, 0, kInf, 5, 6));
  }
}

TEST(ReferenceGate, BlocksWhereTheOutputRoundsToZero) {
  const Tensors in{{kX, {1, 2}},        {kDy, {5, 6}}, {kScale, {0x1p-25}}, {kBias, {0}},
                   {kGamma, {0x1p-25}}, {kBeta, {0}},  {kMean, {0}},        {kInvStd, {1}}};
  Tensors out = run({.kind = OpKind::kTail,
                     .shape = {.n = 2},
                     .dtype = DType::kF16,
                     .epilogue = {.activation = core::gated_relu(Gate::kBits)}},
                    in);
  EXPECT_THAT(out[kY], ElementsAre(0, 0x1p-24));
  for (const Gate gate : {Gate::kRecompute, Gate::kBits}) {
    EXPECT_THAT(run({.kind = OpKind::kActivationGrad,
                     .shape = {.n = 2},
                     .dtype = DType::kF16,
                     .epilogue = {.activation = core::gated_relu(gate)}},
                    out)[kDx],
                ElementsAre(0, 6));
  }
}

// A narrow spread around a large mean puts many values within one rounding of the ReLU's edge. A mask follows
// y. A gate that is recomputed takes the mean off first, so it has the sign of the exact result.
void expect_gate_to_match_output(Gate gate, DType dtype, Engine engine) {
  const Op forward{.kind = OpKind::kNorm,
                   .shape = {.n = 3, .h = 13, .w = 13, .c = 70},
                   .dtype = dtype,
                   .eps = 1e-9,
                   .epilogue = {.activation = core::gated_relu(gate)}};
  SCOPED_TRACE(core::describe(forward));
  Tensors in = make_inputs(forward, noise);
  for (double& value : in[kX]) value = 100 + 40 * 100 * core::unit_roundoff(dtype) * value;
  in[kDy] = Values(in[kX].size(), 1);
  Tensors out = run({.kind = OpKind::kActivationGrad,
                     .shape = forward.shape,
                     .dtype = dtype,
                     .epilogue = {.activation = core::gated_relu(gate)}},
                    run(forward, in, engine), engine);
  Values passes;
  for (std::size_t i = 0; i < out[kY].size(); ++i) {
    const std::size_t c = i % forward.shape.c;
    const long double xhat =
        (static_cast<long double>(core::round_to(dtype, out[kX][i])) - out[kMean][c]) * out[kInvStd][c];
    passes.push_back((gate == Gate::kRecompute ? xhat * out[kGamma][c] + out[kBeta][c] : out[kY][i]) > 0 ? 1
                                                                                                         : 0);
  }
  EXPECT_THAT(passes, testing::AllOf(testing::Contains(0), testing::Contains(1)));
  EXPECT_EQ(out[kDx], passes);
}

TEST(ReferenceGate, PassesExactlyWhereTheOutputIsPositive) {
  for (const Gate gate : {Gate::kRecompute, Gate::kBits, Gate::kLegacyWords}) {
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
      expect_gate_to_match_output(gate, dtype, Engine::kBackend);
      expect_gate_to_match_output(gate, dtype, Engine::kOracle);
    }
  }
}

}  // namespace
}  // namespace twinfuse::reference
