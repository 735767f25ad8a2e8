// Layer norm in training, from a caller who has no mean or inverse-variance tensors.
#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::Pointwise;

class TrainingLayerNorm : public OnBackend {};

// Row r alternates r + 2 and r - 2: its mean is r and its variance 4, so with eps = 12 it becomes +-0.5.
TEST_P(TrainingLayerNorm, TakesOnlyAWeightAndABias) {
  constexpr int kRows = 4, kWidth = 64;
  Rig rig(context(), "layernorm n=4 c=64 eps=12 mode=train dtype=f32");
  EXPECT_THAT(rig.plan().parameters(),
              ElementsAre(Field(&ParameterInfo::name, "weight"), Field(&ParameterInfo::name, "bias")));
  Values x, y, dx;
  for (int i = 0; i < kRows * kWidth; ++i) {
    const int row = i / kWidth;
    const double sign = i % 2 == 0 ? 1 : -1;
    x.push_back(row + 2 * sign);
    y.push_back(3 * 0.5 * sign + 1);
    // With dy = sign, a quarter of the weighted dy is lost to the variance, and 1 / sqrt(16) scales the rest.
    dx.push_back(3 * sign * 0.75 / 4);
  }
  rig.set("x", x);
  rig.set("dy", [](std::size_t i) { return i % 2 == 0 ? 1.0 : -1.0; });
  rig.fill("weight", 3);
  rig.fill("bias", 1);
  rig.forward();
  rig.backward();
  EXPECT_THAT(rig.get("y"), Pointwise(DoubleNear(1e-5), y));
  EXPECT_THAT(rig.get("dx"), Pointwise(DoubleNear(1e-5), dx));
  EXPECT_THAT(rig.get("grad.weight"), Pointwise(DoubleNear(1e-5), Values(kWidth, kRows * 0.5)));
}

TEST_P(TrainingLayerNorm, IsRightInEveryType) {
  for (const char* type : {"f16", "bf16", "f32"})
    expect_right(GetParam(), std::string("layernorm n=64 c=128 mode=train dtype=") + type);
}

TWINFUSE_ON_EVERY_BACKEND(TrainingLayerNorm);

TEST(GpuTrainingLayerNorm, RunsOnTheGraphApiItself) {
  TWINFUSE_NEED_GPU();
  const PlanReport report = explain(Context({.backend = BackendChoice::kGraph, .tune = false}),
                                    "layernorm n=64 c=128 mode=train dtype=f16");
  for (const bool backward : {false, true})
    EXPECT_EQ(find_op(report, backward, "norm").runs.at(0).backend, "graph") << report;
}

}  // namespace
}  // namespace twinfuse::test
