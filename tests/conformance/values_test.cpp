// The contracts on values, on every backend.
#include <algorithm>
#include <cmath>

#include "base/numeric.hpp"
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;

class Contracts : public OnBackend {
 protected:
  // Runs `rig`, and the same layer in f64 on the same inputs.
  static std::map<std::string, Values> run_beside_f64(const Rig& rig, const std::string& spec) {
    Rig exact(cpu(), spec + " dtype=f64");
    exact.copy_inputs(rig);
    for (const Rig* each : {&rig, &std::as_const(exact)}) {
      each->forward();
      each->backward();
    }
    return exact.results();
  }
};

TEST_P(Contracts, TheRunningVarianceIsUnbiased) {
  for (const std::string type : {"f16", "f32"}) {
    Rig rig(context(), "batchnorm n=4 c=1 h=1 w=1 dtype=" + type);
    rig.set("x", {1, 2, 3, 4});
    rig.fill("bn.running_mean", 0);
    rig.fill("bn.running_var", 1);
    rig.forward();
    EXPECT_THAT(rig.get("bn.running_mean"), ElementsAre(DoubleNear(0.25, 1e-6)));
    EXPECT_THAT(rig.get("bn.running_var"), ElementsAre(DoubleNear(0.9 + 0.1 * 5 / 3, 1e-6)));
  }
}

TEST_P(Contracts, EpsIsUsedAsGiven) {
  Rig rig(context(), "batchnorm n=2 c=1 h=1 w=1 eps=1e-7");
  rig.set("x", {-1e-3, 1e-3});
  rig.fill("bn.weight", 1);
  rig.fill("bn.bias", 0);
  rig.forward();
  EXPECT_NEAR(rig.get("y")[1], 1 / std::sqrt(1.1), 1e-5);
}

TEST_P(Contracts, NoGradientPassesAtExactlyZero) {
  for (const std::string type : {"f16", "bf16", "f32"}) {
    SCOPED_TRACE(type);
    Rig rig(context(), "basic n=4 c=32 h=10 w=10 dtype=" + type);
    const Values noise = rig.get("x"), dy = rig.get("dy");
    rig.set("x", [&](std::size_t i) { return std::max(noise[i], 0.0); });
    rig.fill("bn2.weight", 0);
    rig.fill("bn2.bias", 0);
    rig.forward();
    rig.backward();
    Values wanted = dy;
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = noise[i] > 0 ? dy[i] : 0;
    EXPECT_EQ(relative_error(rig.get("dx"), wanted), 0);

    rig.fill("bn2.weight", 1);
    rig.fill("bn1.weight", 0);
    rig.fill("bn1.bias", 0);
    rig.forward();
    rig.backward();
    EXPECT_THAT(rig.get("grad.bn1.bias"), Each(0.0));
  }
}

TEST_P(Contracts, ANanOrInfShows) {
  const auto finite = [](const Values& values) {
    return std::ranges::count_if(values, [](double v) { return std::isfinite(v); });
  };
  Rig rig(context(), "basic n=4 c=32 h=10 w=10 dtype=f16");
  rig.forward();
  const Values y = rig.get("y");
  Values dy = rig.get("dy");
  dy[std::ranges::max_element(y) - y.begin()] = INFINITY;
  rig.set("dy", dy);
  rig.backward(true);
  EXPECT_LT(finite(rig.get("grad.conv1.weight")), 32 * 32 * 9);

  Values x = rig.get("x");
  x[777] = NAN;
  rig.set("x", x);
  rig.forward(true);
  EXPECT_EQ(finite(rig.get("y")), 0);
}

TEST_P(Contracts, ALargeMeanCostsF32Little) {
  const std::string spec = "batchnorm n=4 c=32 h=10 w=10";
  Rig rig(context(), spec);
  const Values noise = rig.get("x");
  rig.set("x", [&](std::size_t i) { return noise[i] + 1e4; });
  const auto exact = run_beside_f64(rig, spec);
  EXPECT_LT(relative_error(rig.get("y"), exact.at("y")), 1e-2);
  EXPECT_LT(relative_error(rig.get("dx"), exact.at("dx")), 1e-2);
}

TEST_P(Contracts, Bf16KeepsItsScaleAndBiasWide) {
  const std::string spec = "batchnorm n=2 c=64 h=32 w=32";
  Rig rig(context(), spec + " dtype=bf16");
  const Values noise = rig.get("x");
  rig.set("x", [&](std::size_t i) { return 0.1 * noise[i] + (i % 2 == 0 ? 5 : -5); });
  const auto exact = run_beside_f64(rig, spec);
  EXPECT_LT(relative_error(rig.get("y"), exact.at("y")), 1e-2);
}

TEST_P(Contracts, FrozenScalesAreNotNarrowedToF16) {
  const std::string spec = "batchnorm n=4 c=32 h=10 w=10 mode=frozen";
  Rig rig(context(), spec + " dtype=f16");
  const Values noise = rig.get("x");
  rig.set("x", [&](std::size_t i) { return 1e-3 * noise[i]; });
  rig.fill("bn.weight", 300);
  rig.fill("bn.running_mean", 0);
  rig.set("bn.running_var", [](std::size_t c) { return c % 2 == 0 ? 0 : 150000; });
  const auto exact = run_beside_f64(rig, spec);
  EXPECT_LT(relative_error(rig.get("y"), exact.at("y")), 1e-3);
}

TEST_P(Contracts, F32WithoutTf32IsCloseToF64) {
  const std::string spec = "convbn n=4 c=32 h=10 w=10 k=32 r=3 pad=1 tf32=0";
  const Rig rig(context(), spec);
  for (const auto& [name, right] : run_beside_f64(rig, spec))
    EXPECT_LT(relative_error(rig.get(name), right), 1e-5) << name;
}

TEST_P(Contracts, ALayerNormOverOneChannelHasNoInputGradient) {
  const Rig rig(context(), "layernorm n=87 c=1 eps=1e-7");
  rig.forward();
  rig.backward();
  EXPECT_THAT(rig.get("dx"), Each(0.0));
}

TEST_P(Contracts, LongF16SumsDoNotOverflow) {
  for (const std::string spec : {"batchnorm n=16 c=3 h=224 w=224", "batchnorm n=160 c=35 h=48 w=24"}) {
    Rig rig(context(), spec + " dtype=f16");
    rig.set("x", [](std::size_t i) { return core::uniform(core::mix(2 * i)); });
    rig.set("dy", [](std::size_t i) { return core::uniform(core::mix(2 * i + 1)); });
    const auto exact = run_beside_f64(rig, spec);
    EXPECT_LT(relative_error(rig.get("dx"), exact.at("dx")), 1e-3) << spec;
  }
}

TEST_P(Contracts, ANanPassesThroughBatchNormAndRelu) {
  Rig rig(context(), "batchnorm n=4 c=32 h=10 w=10 act=relu dtype=f16");
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return i == 37 ? NAN : x[i]; });
  rig.forward();
  const Values y = rig.get("y");
  for (std::size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isnan(y[i]), i % 32 == 5) << i;
}

TEST_P(Contracts, AFrozenBackwardCanRunTwice) {
  const Rig rig(context(), "batchnorm n=4 c=32 h=10 w=10 mode=frozen");
  const Values weight = rig.get("bn.weight"), variance = rig.get("bn.running_var");
  Values wanted = rig.get("dy");
  for (std::size_t i = 0; i < wanted.size(); ++i)
    wanted[i] *= weight[i % 32] / std::sqrt(variance[i % 32] + 1e-5);
  rig.forward();
  for (int round = 0; round < 2; ++round) {
    rig.backward();
    EXPECT_LT(relative_error(rig.get("dx"), wanted), 1e-6);
  }
}

TEST_P(Contracts, AFoldedConvBnGivesTheSameResults) {
  const Context shared = context();
  const std::string shape = " n=4 c=32 h=10 w=10 k=32 r=3 pad=1 act=relu residual=1 tf32=0";
  const std::string spec = "convbn" + shape + " bias=1 mode=eval";
  Rig trained(shared, spec);
  const Rig folded(shared, "convbias" + shape);
  const Layer layer =
      fold(shared, parse_spec(spec).layer, trained.parameters, folded.parameters[0], folded.parameters[1]);
  EXPECT_EQ(to_string(Spec{layer, {4, 10, 10}, false}), folded.plan().report().spec);
  trained.forward();
  folded.forward();
  EXPECT_LT(relative_error(folded.get("y"), trained.get("y")), 1e-5);

  const Values before = folded.get("conv.bias");
  trained.fill("bn.weight", 1e8);
  TensorView narrow = folded.parameters[0];
  narrow.dtype = DType::kF16;
  EXPECT_THAT(
      error_of(
          ErrorCode::kInvalidArgument,
          [&] { fold(shared, parse_spec(spec).layer, trained.parameters, narrow, folded.parameters[1]); }),
      ::testing::HasSubstr("not finite in f16"));
  EXPECT_EQ(folded.get("conv.bias"), before);
}

TEST_P(Contracts, DilationWorksWhenDeterministic) {
  const Spec spec = parse_spec("basic n=4 c=32 h=11 w=9 dilation=2 dtype=f16");
  const LayerCheck check = check_layer(spec, generate_inputs(spec), {{GetParam()}, {.deterministic = true}});
  EXPECT_TRUE(check.passed) << check;
}

TEST_P(Contracts, DeterministicRunsGiveTheSameBits) {
  const auto run = [] {
    const Rig rig(Context({.backend = GetParam(), .deterministic = true}),
                  "bottleneck n=16 c=128 h=20 w=20 width=32 dtype=f16");
    rig.forward();
    rig.backward();
    return rig.results();
  };
  EXPECT_TRUE(run() == run());
}

INSTANTIATE_TEST_SUITE_P(On, Contracts, kEveryBackend, backend_name);

}  // namespace
}  // namespace twinfuse::test
