// Replay files, and the results that they may hold.
#include <gmock/gmock.h>

#include "base/text.hpp"
#include "io/scratch_folder.hpp"
#include "support/gpu.hpp"
#include "support/rig.hpp"
#include "verify/check_on_cpu.hpp"

namespace twinfuse {
namespace {

using core::text;
using testing::Contains;
using testing::HasSubstr;
using testing::Key;

TensorFile recorded(const Spec& spec, const PlantedFault& fault = {}) {
  const TensorFile inputs = generate_inputs(spec);
  return with_results(inputs, check_on_cpu(spec, inputs, fault).backends.at(0));
}

HostTensor times(const HostTensor& tensor, double factor) {
  std::vector<double> values = tensor.values();
  for (double& value : values) value *= factor;
  return HostTensor::from_values(values, tensor.shape, DType::kF32);
}

TEST(Replay, KeepsMetadataAndGivesParametersTheNamesOfSpecText) {
  const test::ScratchFolder folder;
  const Spec spec{ConvBn({.in_channels = 2, .out_channels = 3, .conv_name = "bn", .bn_name = "conv"}),
                  {2, 3, 3}};
  TensorFile file = recorded(spec);
  file.metadata["note"] = "mine";
  write_replay(folder / "case", {spec, file});

  const Replay replay = read_replay(folder / "case");
  EXPECT_EQ(replay.tensors.metadata.at("note"), "mine");
  EXPECT_EQ(replay.tensors.tensors.at("conv.weight").bytes, file.tensors.at("bn.weight").bytes);
  EXPECT_THAT(replay.tensors.tensors, Contains(Key("updated.bn.running_var")));
  const LayerCheck check = check_on_cpu(replay.spec, replay.tensors);
  EXPECT_TRUE(check.passed) << check;
  EXPECT_EQ(check.stored.value().tensors.size(), check.backends.at(0).tensors.size());
}

TEST(StoredResults, TheReportSaysWhichSideIsOff) {
  const Spec spec = parse_spec("convbn n=2 c=3 h=5 w=5 k=4 r=3 pad=1");
  const PlantedFault fault{PlantedFault::Kind::kBiasedVariance};
  const TensorFile right = recorded(spec), wrong = recorded(spec, fault);
  EXPECT_THAT(text(check_on_cpu(spec, right)), HasSubstr("reference agrees with the stored results"));
  EXPECT_THAT(text(check_on_cpu(spec, right, fault)),
              HasSubstr("reference is off here; the stored results are right"));
  EXPECT_THAT(text(check_on_cpu(spec, wrong, fault)),
              HasSubstr("Both reference and the stored results are off"));

  const LayerCheck check = check_on_cpu(spec, wrong);
  EXPECT_THAT(text(check), HasSubstr("The stored results are off; reference is right here"));
  EXPECT_FALSE(check.passed);
  EXPECT_TRUE(check.backends.at(0).passed);
  for (const TensorError& row : check.backends.at(0).tensors) {
    EXPECT_EQ(row.from_stored.value() > 1e-4, row.tensor == "bn.running_var") << row.tensor;
  }
}

TEST(StoredResults, MayBeAFewButMustFitTheLayer) {
  const Spec spec = parse_spec("batchnorm n=2 c=3 h=4 w=4");
  const TensorFile full = recorded(spec);
  TensorFile file = generate_inputs(spec);
  EXPECT_FALSE(check_on_cpu(spec, file).stored);
  file.tensors["dx"] = full.tensors.at("dx");
  EXPECT_EQ(check_on_cpu(spec, file).stored.value().tensors.size(), 1);

  const auto error = [&] {
    return test::error_of(ErrorCode::kInvalidArgument, [&] { check_on_cpu(spec, file); });
  };
  file.tensors.at("dx").shape = {2, 3, 4, 4};
  EXPECT_THAT(error(), HasSubstr("'dx' has the shape [2, 3, 4, 4], but the layer gives [2, 4, 4, 3]"));
  file.tensors.erase("dy");
  EXPECT_THAT(error(), HasSubstr("'dx' is not one that this layer gives without a 'dy'"));
}

// Tripling dy and the conv weights, with nine times the eps, changes a training block's results by known
// factors, and every rounding on the way. That is a second right computation, with luck of its own.
TensorFile with_other_roundings(const std::string& spec, TensorFile inputs) {
  TensorFile tripled = inputs;
  for (auto& [name, tensor] : tripled.tensors) {
    if (name == "dy" || (name != "x" && tensor.shape.size() == 4)) tensor = times(tensor, 3);
  }
  const Context cpu({.backend = BackendChoice::kReference});
  for (const auto& [name, tensor] : run_layer(cpu, parse_spec(spec + " eps=9e-5"), tripled).tensors) {
    if (name.find("running") != std::string::npos) continue;
    const bool unchanged = name == "y" || (name != "dx" && tensor.shape.size() == 4);
    inputs.tensors[name] = times(tensor, unchanged ? 1 : 1.0 / 3);
  }
  return inputs;
}

TEST(StoredResults, RightOnesOfTinyLayersDoNotFailByChance) {
  const Context cpu({.backend = BackendChoice::kReference});
  int unlucky = 0;
  for (int seed = 0; seed < 240; ++seed) {
    const std::string layer =
        text(seed % 2 == 0 ? "convbn r=1" : "basic", " n=", 2 + seed % 7, " h=", 2 + seed % 5,
             " w=3 c=", 1 + seed / 2 % 2, " k=", 1 + seed / 4 % 2, " tf32=0");
    const std::string typed = layer + (seed % 3 == 0 ? " dtype=f16" : " dtype=f32");
    // bf16 values can be tripled exactly in both types.
    const TensorFile inputs = generate_inputs(parse_spec(layer + " dtype=bf16"), seed);
    const LayerCheck check = check_layer(parse_spec(typed), with_other_roundings(typed, inputs),
                                         {.compare_ops = false, .contexts = {cpu}});
    EXPECT_TRUE(check.passed) << "seed " << seed << ": " << check;
    // The CPU's own results pass on the first plain run, so their limit is that of one run alone.
    for (const TensorError& stored : check.stored.value().tensors) {
      for (const TensorError& own : check.backends.at(0).tensors) {
        if (own.tensor == stored.tensor && stored.error > own.limit) ++unlucky;
      }
    }
  }
  EXPECT_GT(unlucky, 0) << "One plain run would have done for all of these.";
}

TEST(StoredResults, ASmallErrorInOneValueStillFails) {
  const Spec spec = parse_spec("convbn n=4 c=1 h=6 w=6 k=1 r=3");
  for (const char* name : {"y", "grad.bn.weight", "grad.bn.bias", "updated.bn.running_var"}) {
    TensorFile file = recorded(spec);
    file.tensors.at(name) = times(file.tensors.at(name), 1.001);
    EXPECT_FALSE(check_on_cpu(spec, file).passed) << name;
  }
}

TEST(ReplayGpu, AlsoRunsTheBackendThatTheFileNames) {
  TWINFUSE_NEED_GPU();
  const Spec spec = parse_spec("convbn n=4 c=16 h=8 w=8 k=16 r=3 pad=1 dtype=f16");
  TensorFile file = recorded(spec);
  file.metadata[kReplayBackendKey] = "native";
  const LayerCheck check = check_layer(spec, file, {.context = {.tune = false}});
  EXPECT_TRUE(check.passed) << check;
  ASSERT_EQ(check.backends.size(), 3);
  EXPECT_EQ(check.backends.back().backend, BackendChoice::kAuto);
}

}  // namespace
}  // namespace twinfuse
