#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "support/gpu.hpp"
#include "twinfuse/twinfuse.hpp"
#include "verify/check_on_cpu.hpp"

namespace twinfuse {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> wrong_tensors(const LayerCheck& check) {
  std::vector<std::string> names;
  for (const TensorError& row : check.backends.at(0).tensors) {
    if (!row.passed) names.push_back(row.tensor);
  }
  return names;
}

TensorError row_of(const LayerCheck& check, const std::string& name) {
  for (const TensorError& row : check.backends.at(0).tensors) {
    if (row.tensor == name) return row;
  }
  throw std::out_of_range(name);
}

void fill(HostTensor& tensor, double value) {
  tensor = HostTensor::from_values(std::vector<double>(element_count(tensor.shape), value), tensor.shape,
                                   tensor.dtype);
}

class CheckInType : public testing::TestWithParam<std::string> {
 protected:
  static Spec typed(const std::string& text) { return parse_spec(text + " dtype=" + GetParam()); }
};

TEST_P(CheckInType, PassesRightResults) {
  for (const char* text :
       {"convbn n=2 c=4 h=9 w=7 k=6 r=3 stride=2 pad=1 groups=2 act=relu residual=1",
        "bottleneck n=2 c=8 h=6 w=6 width=3 stride=2 mode=frozen", "basic n=2 c=4 h=6 w=6 mode=eval",
        "convbias n=2 c=3 h=6 w=6 k=5 r=3 act=relu residual=1 alpha1=0.5 alpha2=-2",
        "bias n=2 c=3 h=4 w=4 act=relu", "layernorm n=6 c=10", "layernorm n=2 c=7 h=3 w=2 mode=eval",
        "basic n=2 c=4 h=6 w=6 k=6 groups=2 bias=1",
        "batchnorm n=4 c=5 h=6 w=6; maxpool r=2 stride=2; avgpool; linear k=3"}) {
    const Spec spec = typed(text);
    const LayerCheck check = check_on_cpu(spec, generate_inputs(spec));
    EXPECT_TRUE(check.passed) << check;
    EXPECT_GT(check.backends.at(0).ops.comparisons, 0);
    EXPECT_GT(row_of(check, "y").error, 0) << "The oracle ran in the spec's own type.";
    EXPECT_LT(row_of(check, "y").limit, GetParam() == "f32" ? 1e-5 : 0.05);
  }
}

TEST_P(CheckInType, FailsABorderRowBothWays) {
  const Spec spec = typed("basic n=4 c=8 h=12 w=12");
  const LayerCheck check =
      check_on_cpu(spec, generate_inputs(spec), {PlantedFault::Kind::kBorderRow, "conv2"});
  EXPECT_FALSE(check.passed);
  EXPECT_THAT(wrong_tensors(check), Contains("y")) << check;
  EXPECT_EQ(check.backends.at(0).ops.first_mismatches.at(0).layer, "conv2");
}

TEST_P(CheckInType, PassesOnBothCudnnApis) {
  TWINFUSE_NEED_GPU();
  const Spec spec = typed("basic n=4 c=32 h=12 w=12 k=64 stride=2");
  const LayerCheck check = check_layer(spec, generate_inputs(spec), {.context = {.tune = false}});
  EXPECT_TRUE(check.passed) << check;
  EXPECT_EQ(check.backends.at(0).backend, BackendChoice::kLegacy);
  EXPECT_EQ(check.backends.at(1).backend, BackendChoice::kGraph);
}

INSTANTIATE_TEST_SUITE_P(Types, CheckInType, testing::Values("f16", "bf16", "f32"),
                         [](const auto& each) { return each.param; });

TEST(CheckLayer, FailsABiasedVarianceInThatTensorAlone) {
  const Spec spec = parse_spec("batchnorm n=4 c=3 h=8 w=8 act=relu");
  const LayerCheck check = check_on_cpu(spec, generate_inputs(spec), {PlantedFault::Kind::kBiasedVariance});
  EXPECT_THAT(wrong_tensors(check), testing::ElementsAre("bn.running_var"));
  EXPECT_THAT((std::ostringstream() << check).str(), HasSubstr("WRONG"));
  EXPECT_EQ(nlohmann::json::parse(to_json(check)).at("passed"), false);
}

TEST(CheckLayer, ANanPassesWhereTheOracleHasIt) {
  const Spec spec = parse_spec("batchnorm n=2 c=3 h=4 w=4");
  TensorFile inputs = generate_inputs(spec);
  std::vector<double> x = inputs.tensors.at("x").values();
  x[1] = std::nan("");
  inputs.tensors.at("x") = HostTensor::from_values(x, {2, 4, 4, 3}, DType::kF32);
  const LayerCheck check = check_on_cpu(spec, inputs);
  EXPECT_TRUE(check.passed) << check;
  EXPECT_GT(row_of(check, "y").error, 0) << "The other channels were not compared.";
}

TEST(CheckLayer, AnOverflowFailsThoughThePlainRunOverflowsToo) {
  const Spec spec = parse_spec("convbn n=2 c=4 h=2 w=2 k=2 r=1 dtype=f16");
  TensorFile inputs = generate_inputs(spec);
  fill(inputs.tensors.at("x"), 60000);
  fill(inputs.tensors.at("conv.weight"), 1);
  const LayerCheck check = check_on_cpu(spec, inputs);
  EXPECT_THAT(wrong_tensors(check), Contains("y"));
  EXPECT_TRUE(
      nlohmann::json::parse(to_json(check)).at("backends").at(0).at("tensors").back().at("error").is_null());
}

TEST(CheckLayer, ResultsOfAllZeroesPass) {
  const Spec spec = parse_spec("basic n=2 c=3 h=4 w=4");
  TensorFile inputs = generate_inputs(spec);
  fill(inputs.tensors.at("dy"), 0);
  const LayerCheck check = check_on_cpu(spec, inputs);
  EXPECT_THAT(wrong_tensors(check), IsEmpty());
  EXPECT_EQ(row_of(check, "dx").error, 0);
}

TEST(CheckLayer, CountsOnlyItsOwnComparisonsInAGivenContext) {
  const Spec spec = parse_spec("convbn n=2 c=3 h=6 w=6 k=4 r=3");
  const Context faulty({.backend = BackendChoice::kReference,
                        .on_mismatch = OnMismatch::kLog,
                        .fault = {PlantedFault::Kind::kBorderRow}});
  const auto ops = [&](bool compare_ops) {
    const LayerCheck check =
        check_layer(spec, generate_inputs(spec), {.compare_ops = compare_ops, .contexts = {faulty}});
    EXPECT_THAT(wrong_tensors(check), Contains("y"));
    return check.backends.at(0).ops;
  };
  const CheckSummary first = ops(true), second = ops(true), skipped = ops(false);
  EXPECT_EQ(faulty.check_summary().mismatches, 2);
  EXPECT_EQ(second.mismatches, 1);
  EXPECT_EQ(second.first_mismatches.size(), 1);
  EXPECT_EQ(second.comparisons, first.comparisons);
  EXPECT_EQ(skipped.comparisons, 0);
  EXPECT_THAT(skipped.pairs, IsEmpty());
}

TEST(CheckLayer, TheOracleGetsTheRoundedInputs) {
  const TensorFile inputs = generate_inputs(parse_spec("maxpool n=2 c=3 h=4 w=4 r=2"));
  EXPECT_EQ(row_of(check_on_cpu(parse_spec("maxpool n=2 c=3 h=4 w=4 r=2 dtype=bf16"), inputs), "y").error, 0);
}

}  // namespace
}  // namespace twinfuse
