// The report that `twinfuse explain` prints must show each API's fused forms doing the work.
#include <gmock/gmock.h>

#include "support/gpu.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

PlanReport explain(BackendChoice backend, std::int64_t width) {
  const Bottleneck block({.in_channels = 256, .width = width, .out_channels = 256});
  return Context({.backend = backend, .tune = backend != BackendChoice::kGraph, .cache_directory = ""})
      .plan(block, {8, 28, 28, DType::kF16})
      .report();
}

// The plan that runs first for the layer's op of that kind.
std::string lead(const PlanReport& report, const std::string& layer, const std::string& kind) {
  for (const OpReport& op : report.ops) {
    if (op.layer == layer && op.op.starts_with(kind + " ")) return op.runs.front().plan;
  }
  ADD_FAILURE() << layer << " has no op " << kind << " in\n" << report;
  return {};
}

void expect_no_borrowing(const PlanReport& report, const std::string& other) {
  for (const OpReport& op : report.ops) {
    for (const CandidateReport& run : op.runs) EXPECT_NE(run.backend, other) << op.op;
  }
}

TEST(GpuFusion, LegacyRunsOnFusedOps) {
  TWINFUSE_NEED_GPU();
  const PlanReport report = explain(BackendChoice::kLegacy, 64);
  const auto fused = [](const std::string& op) { return "cudnnFusedOpsExecute(" + op + ")"; };
  EXPECT_EQ(lead(report, "conv1", "conv_forward+stats"), fused("SCALE_BIAS_ACTIVATION_CONV_BNSTATS"));
  for (const char* conv : {"conv2", "conv3"}) {
    EXPECT_EQ(lead(report, conv, "prologue+conv_forward+stats"), fused("SCALE_BIAS_ACTIVATION_CONV_BNSTATS"));
    EXPECT_EQ(lead(report, conv, "prologue+weight_grad"), fused("SCALE_BIAS_ACTIVATION_WGRAD"));
  }
  for (const char* bn : {"bn1", "bn2", "bn3"})
    EXPECT_EQ(lead(report, bn, "finalize"), fused("BN_FINALIZE_STATISTICS_TRAINING"));
  EXPECT_EQ(lead(report, "bn3", "tail+add+relu"), fused("SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK"));
  EXPECT_EQ(lead(report, "bn3", "tail_grad+fork"), fused("DACTIVATION_FORK_DBATCHNORM"));
  EXPECT_EQ(lead(report, "bn1", "tail_grad"), fused("DACTIVATION_FORK_DBATCHNORM"));
  expect_no_borrowing(report, "graph");
}

TEST(GpuFusion, DeterministicLeavesNoSumsToCudnnsConvolutions) {
  TWINFUSE_NEED_GPU();
  const Spec spec = parse_spec("bottleneck n=8 c=64 h=16 w=16 width=32 stride=2 dtype=f16");
  const Context context({.backend = BackendChoice::kGraph, .deterministic = true});
  for (const OpReport& op : context.plan(spec.layer, spec.input).report().ops) {
    for (const CandidateReport& run : op.runs) {
      const bool sums =
          run.op.find("+stats") != std::string::npos || run.op.find("+bn_sums") != std::string::npos;
      EXPECT_FALSE(sums && run.backend == "graph") << run.op;
    }
  }
}

TEST(GpuFusion, GraphRunsOnFusedPatterns) {
  TWINFUSE_NEED_GPU();
  const PlanReport report = explain(BackendChoice::kGraph, 64);
  const auto pattern = [](const std::string& operations) {
    return StartsWith("cudnnBackendExecute(" + operations + ";");
  };
  EXPECT_THAT(lead(report, "conv2", "prologue+conv_forward+stats"), pattern("MUL+ADD+RELU+CONV+GEN_STATS"));
  for (const char* conv : {"conv2", "conv3"}) {
    EXPECT_THAT(lead(report, conv, "prologue+weight_grad"), pattern("MUL+ADD+RELU+WGRAD"));
    EXPECT_THAT(lead(report, conv, "data_grad+bn_sums"),
                pattern("DGRAD+SUB+MUL+MUL+ADD+RELU_BWD+BN_BWD_WEIGHTS"));
  }
  EXPECT_THAT(lead(report, "bn1", "finalize"), pattern("BN_FINALIZE"));
  EXPECT_THAT(lead(report, "conv1", "data_grad+add"), pattern("DGRAD+ADD"));
  EXPECT_THAT(lead(report, "bn3", "tail+add+relu"), pattern("MUL+ADD+ADD+RELU+CMP_GT"));
  EXPECT_THAT(lead(report, "bn3", "tail_grad+fork"), pattern("MUL+NORM_BWD"));
  expect_no_borrowing(report, "legacy");
  expect_no_borrowing(report, "native");

  const auto untuned = [](const std::string& text) {
    const Spec spec = parse_spec(text);
    return Context({.backend = BackendChoice::kGraph, .tune = false}).plan(spec.layer, spec.input).report();
  };
  EXPECT_THAT(
      lead(untuned("batchnorm n=8 c=256 h=28 w=28 act=relu residual=1 dtype=f16"), "bn", "norm+add+relu"),
      pattern("NORM_FWD+ADD+RELU+CMP_GT"));
  const PlanReport two = untuned("bottleneck n=8 c=256 h=28 w=28 width=64 dtype=f16; bottleneck width=64");
  EXPECT_THAT(lead(two, "1.conv1", "data_grad+add"), pattern("DGRAD+ADD+SELECT"));
  EXPECT_THAT(lead(two, "0.bn3", "tail_grad"), pattern("NORM_BWD"));
}

TEST(GpuFusion, BiasAndFrozenScaleRunInsideTheConvolution) {
  TWINFUSE_NEED_GPU();
  const auto first_plan = [](BackendChoice backend, const std::string& layer, const std::string& kind) {
    const Spec spec = parse_spec(layer + " n=8 c=64 h=28 w=28 k=64 r=3 pad=1 act=relu dtype=f16");
    return lead(Context({.backend = backend, .tune = false}).plan(spec.layer, spec.input).report(), "conv",
                kind);
  };
  EXPECT_THAT(first_plan(BackendChoice::kLegacy, "convbias", "conv_forward+bias+relu"),
              StartsWith("cudnnConvolutionBiasActivationForward"));
  EXPECT_THAT(first_plan(BackendChoice::kGraph, "convbias", "conv_forward+bias+relu"),
              HasSubstr("(CONV+ADD+RELU;"));
  EXPECT_THAT(first_plan(BackendChoice::kGraph, "convbn mode=eval", "conv_forward+scale+bias+relu"),
              HasSubstr("(CONV+MUL+ADD+RELU;"));
}

TEST(GpuFusion, LegacyIsRightWithOddChannelsWhenTuned) {
  TWINFUSE_NEED_GPU();
  const Spec spec = parse_spec("bottleneck n=8 c=256 h=28 w=28 width=35 k=256 dtype=f16");
  const LayerCheck check =
      check_layer(spec, generate_inputs(spec), {{BackendChoice::kLegacy}, {.cache_directory = ""}});
  EXPECT_TRUE(check.passed) << check;
  EXPECT_THAT(lead(explain(BackendChoice::kLegacy, 35), "conv1", "weight_grad"),
              HasSubstr("cudnnFusedOpsExecute"));
}

}  // namespace
}  // namespace twinfuse::test
