#include <gmock/gmock.h>

#include <cmath>

#include "twinfuse/twinfuse.hpp"

namespace twinfuse {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using testing::Pointwise;

HostTensor tensor(const std::vector<double>& values, const Shape& shape, DType dtype = DType::kF32) {
  return HostTensor::from_values(values, shape, dtype);
}

auto near(const std::vector<double>& values) { return Pointwise(DoubleNear(1e-4), values); }

std::map<std::string, HostTensor> run(const std::string& spec, const TensorFile& inputs) {
  return run_layer(Context({.backend = BackendChoice::kReference}), parse_spec(spec), inputs).tensors;
}

TEST(RunLayer, BatchNormStartsFromDefaultStatistics) {
  const TensorFile inputs{{{"x", tensor({1, 2, 3, 4}, {4, 1})},
                           {"bn.weight", tensor({2}, {1}, DType::kF16)},
                           {"bn.bias", tensor({1}, {1}, DType::kF64)},
                           {"bn.num_batches_tracked", {DType::kI64, {}, std::vector<std::byte>(8)}}}};
  const auto results = run("batchnorm n=4 c=1 h=1 w=1", inputs);
  ASSERT_THAT(results, ElementsAre(Key("bn.running_mean"), Key("bn.running_var"), Key("y")));
  const double step = 2 / std::sqrt(1.25);
  EXPECT_THAT(results.at("y").values(), near({1 - 1.5 * step, 1 - step / 2, 1 + step / 2, 1 + 1.5 * step}));
  EXPECT_THAT(results.at("y").shape, ElementsAre(4, 1));
  EXPECT_THAT(results.at("bn.running_mean").values(), near({0.25}));
  EXPECT_THAT(results.at("bn.running_var").values(), near({1.0667}));
}

TEST(RunLayer, WeightsAndTheirGradientsAreInPyTorchsOrder) {
  // Two pixels of two channels, under a filter that covers both.
  const TensorFile inputs{{{"x", tensor({1, 2, 3, 4}, {1, 1, 2, 2})},
                           {"z", tensor({0.5}, {1, 1})},
                           {"dy", tensor({2}, {1, 1, 1, 1})},
                           {"conv.weight", tensor({1, 10, 100, 1000}, {1, 2, 1, 2})},
                           {"bn.weight", tensor({1}, {1})},
                           {"bn.bias", tensor({0}, {1})}}};
  const auto results = run("convbn n=1 c=2 h=1 w=2 k=1 r=1 s=2 residual=1 mode=frozen eps=1e-30", inputs);
  EXPECT_THAT(results.at("y").values(), near({4231.5}));
  EXPECT_THAT(results.at("dx").values(), near({2, 200, 20, 2000}));
  EXPECT_THAT(results.at("dz").values(), near({2}));
  EXPECT_THAT(results.at("grad.conv.weight").values(), near({2, 6, 4, 8}));
  EXPECT_THAT(results.at("grad.bn.weight").values(), near({8462}));
  EXPECT_THAT(results.at("grad.bn.bias").values(), near({2}));
  EXPECT_THAT(results.at("bn.running_var").values(), near({1}));
}

TEST(RunLayer, ConvBiasWantsAFullTensorInZ) {
  const std::string spec = "convbias n=1 c=1 h=1 w=2 k=1 r=1 act=relu residual=1 alpha1=2 alpha2=3";
  const HostTensor full = tensor({1, -5}, {1, 1, 2, 1});
  TensorFile inputs{{{"x", tensor({1, 2}, {1, 1, 2, 1})},
                     {"z", full},
                     {"dy", tensor({1, 1}, {1, 1, 2, 1})},
                     {"conv.weight", tensor({3}, {1, 1, 1, 1})},
                     {"conv.bias", full}}};
  EXPECT_THAT([&] { run(spec, inputs); },
              testing::ThrowsMessage<Error>(
                  testing::AllOf(HasSubstr("'conv.bias' has the shape [1, 1, 2, 1]"),
                                 HasSubstr("one value per output channel"), HasSubstr("goes in z"))));
  inputs.tensors["conv.bias"] = tensor({0.5}, {1});
  const auto results = run(spec, inputs);
  EXPECT_THAT(results.at("y").values(), near({9.5, 0}));
  EXPECT_THAT(results.at("dx").values(), near({6, 0}));
  EXPECT_THAT(results.at("dz").values(), near({3, 0}));
  EXPECT_THAT(results.at("grad.conv.bias").values(), near({1}));
}

TEST(RunLayer, LayerNormTakesAndGivesRows) {
  const TensorFile inputs{{{"x", tensor({1, 3, 8, 4}, {2, 2})},
                           {"dy", tensor({1, 2, 3, 4}, {2, 2})},
                           {"weight", tensor({2, 3}, {2})},
                           {"bias", tensor({0, 1}, {2})}}};
  const auto results = run("layernorm n=2 c=2", inputs);
  EXPECT_THAT(results.at("y").values(), near({-2, 4, 2, -2}));
  EXPECT_THAT(results.at("grad.weight").values(), near({2, -2}));
  EXPECT_THAT(results.at("y").shape, ElementsAre(2, 2));
  EXPECT_THAT(results.at("dx").shape, ElementsAre(2, 2));
  EXPECT_THAT(generate_inputs(parse_spec("layernorm n=5 c=3")).tensors.at("dy").shape, ElementsAre(5, 3));
}

TEST(RunLayer, ABiasBeforeATrainingBatchNormMovesOnlyTheRunningMean) {
  const std::string spec = "convbn n=2 c=2 h=3 w=3 k=1 r=1";
  TensorFile inputs = generate_inputs(parse_spec(spec));
  inputs.tensors["conv.bias"] = tensor({4}, {1});
  const auto plain = run(spec, inputs), biased = run(spec + " bias=1", inputs);
  EXPECT_THAT(biased.at("y").values(), near(plain.at("y").values()));
  EXPECT_THAT(biased.at("bn.running_mean").values(), near({plain.at("bn.running_mean").values()[0] + 0.4}));
  EXPECT_THAT(biased.at("grad.conv.bias").values(), ElementsAre(0));
}

TEST(RunLayer, RoundsActivationsToTheSpecsType) {
  const TensorFile inputs{{{"x", tensor({257.1}, {1, 1}, DType::kF64)}}};
  const HostTensor coarse = run("avgpool n=1 c=1 h=1 w=1 dtype=bf16", inputs).at("y");
  EXPECT_EQ(coarse.dtype, DType::kF32);
  EXPECT_THAT(coarse.values(), ElementsAre(258));
  EXPECT_THAT(run("avgpool n=1 c=1 h=1 w=1 dtype=f64", inputs).at("y").values(), ElementsAre(257.1));
}

TEST(RunLayer, AnEmptyBatchGivesZeroGradients) {
  const std::string spec = "basic n=0 c=2 h=4 w=4";
  const TensorFile inputs = generate_inputs(parse_spec(spec));
  const auto results = run(spec, inputs);
  EXPECT_THAT(results.at("y").shape, ElementsAre(0, 4, 4, 2));
  EXPECT_THAT(results.at("grad.conv1.weight").values(), Each(0));
  EXPECT_EQ(results.at("bn1.running_mean").bytes, inputs.tensors.at("bn1.running_mean").bytes);
}

TEST(RunLayer, NamesTheTensorThatIsWrong) {
  const std::string spec = "convbn n=2 c=3 h=4 w=4 k=5 r=1 residual=1";
  const auto error_with = [&](const std::string& name,
                              const std::optional<HostTensor>& replacement) -> std::string {
    TensorFile inputs = generate_inputs(parse_spec(spec));
    inputs.tensors.erase(name);
    if (replacement) inputs.tensors[name] = *replacement;
    try {
      run(spec, inputs);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kInvalidArgument) return error.what();
    }
    return "no kInvalidArgument";
  };
  EXPECT_THAT(error_with("z", {}), HasSubstr("no tensor 'z'; the layer needs one of shape [2, 4, 4, 5]"));
  EXPECT_THAT(error_with("bn.bias", {}), HasSubstr("no tensor 'bn.bias'"));
  EXPECT_THAT(error_with("x", tensor(std::vector<double>(96), {2, 3, 4, 4})),
              HasSubstr("'x' has the shape [2, 3, 4, 4], but the layer needs [2, 4, 4, 3]"));
  EXPECT_THAT(error_with("bn.running_var", tensor({1}, {1})),
              HasSubstr("'bn.running_var' has the shape [1]"));
  EXPECT_THAT(error_with("bn.weight", HostTensor{DType::kU8, {5}, std::vector<std::byte>(5)}),
              HasSubstr("'bn.weight' has the type u8"));
  EXPECT_THAT(error_with("bn.weight", HostTensor{.shape = {5}}), HasSubstr("'bn.weight' has 0 bytes"));
  EXPECT_THAT([&] { run(spec + " mode=eval", generate_inputs(parse_spec(spec))); },
              testing::ThrowsMessage<Error>(HasSubstr("mode=eval has no backward pass")));
}

TEST(GenerateInputs, AreExactInTheSpecsTypeAndFixedByTheSeed) {
  const Spec spec = parse_spec("convbn n=2 c=3 h=4 w=4 k=16 r=3 residual=1 dtype=bf16");
  const TensorFile inputs = generate_inputs(spec, 1), same = generate_inputs(spec, 1),
                   other = generate_inputs(spec, 2);
  ASSERT_EQ(inputs.tensors.size(), 8);
  for (const auto& [name, each] : inputs.tensors) {
    EXPECT_EQ(tensor(each.values(), each.shape, DType::kBF16).values(), each.values()) << name;
    EXPECT_EQ(each.bytes, same.tensors.at(name).bytes) << name;
    EXPECT_NE(each.bytes, other.tensors.at(name).bytes) << name;
  }
  EXPECT_NE(inputs.tensors.at("z").bytes, inputs.tensors.at("dy").bytes);
  EXPECT_THAT(inputs.tensors.at("bn.running_var").values(), Each(testing::Gt(0)));
}

TEST(GenerateInputs, HaveNoDyInEvalMode) {
  EXPECT_FALSE(generate_inputs(parse_spec("batchnorm n=2 c=3 h=4 w=4 mode=eval")).tensors.contains("dy"));
}

}  // namespace
}  // namespace twinfuse
