// Flat and constant data: statistics of the values as stored, and the range of cuDNN's forms.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/numeric.hpp"
#include "compat/lab.hpp"
#include "support/rig.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse::test {
namespace {

using core::Op;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kFlatSpec = "convbn n=2 c=8 h=12 w=12 k=8 r=1 dtype=bf16";

// The graph backend has this one way to convolve and take statistics, and it is the fastest.
Script fused_statistics(const Way& way) {
  return [way](const std::string& backend, const Op& op) {
    if (op.kind == kConv && op.moments() != core::Moments::kNone)
      return backend == "graph" ? Ways{way} : Ways{};
    return op.is_convolution() && backend == "legacy" ? Ways{Way{}} : basic_ops(backend, op);
  };
}

// One API takes raw sums alone, and like cuDNN it prefers an f16 scale where `half_scale`.
Script raw_sums_only(bool half_scale) {
  return [half_scale](const std::string& backend, const Op& op) {
    const bool folds = op.kind == core::OpKind::kFinalize || op.kind == core::OpKind::kTail;
    const bool refused = op.moments() == core::Moments::kCentred || (folds && op.half_scale != half_scale);
    return refused ? Ways{} : basic_ops(backend, op);
  };
}

void flatten_x(Rig& rig) {
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return 1 + (i < 16 ? x[i] : 0); });
}

TEST(FlatData, AdmissionDropsAPlanThatSumsBeforeItRounds) {
  Lab lab(fused_statistics({"early", 1, Flaw::kSumsBeforeRounding}));
  const Rig rig(lab.context(), kFlatSpec);
  EXPECT_NE(runner(rig.plan(), kConv), "graph/early");
  EXPECT_EQ(rejection(rig.plan(), "graph/early").verdict, Verdict::kWrong);
}

TEST(FlatData, TheCheckCatchesAPlanThatSumsBeforeItRounds) {
  Lab lab(fused_statistics({"early", 1, Flaw::kSumsBeforeRounding}));
  lab.flaws_show = false;
  Rig rig(lab.context(), kFlatSpec);
  ASSERT_EQ(runner(rig.plan(), kConv), "graph/early");
  flatten_x(rig);
  rig.forward(true);
  lab.flaws_show = true;
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }),
              AllOf(HasSubstr("mean["), HasSubstr("graph is wrong")));
}

TEST(FlatData, OnlyItsOwnBackendRunsAPlanThatIsNotExact) {
  Lab lab(fused_statistics(
      {.name = "early", .microseconds = 1, .flaw = Flaw::kSumsBeforeRounding, .exact = false}));
  const Rig mixed(lab.context(), kFlatSpec);
  EXPECT_EQ(lab.count(Lab::Event::kRun, "early"), 0);
  lab.script = [either = lab.script](const std::string& backend, const Op& op) {
    return backend == "graph" && op.moments() == core::Moments::kCentred ? Ways{} : either(backend, op);
  };
  const Context context = lab.context({.backend = BackendChoice::kGraph});
  Rig named(context, kFlatSpec);
  EXPECT_EQ(runner(named.plan(), kConv), "graph/early");
  flatten_x(named);
  named.forward(true);
  EXPECT_EQ(context.check_summary().mismatches, 0);
  EXPECT_EQ(context.check_summary().range_warnings, 1);
}

TEST(FlatData, AutoHasNoRawSumsAndNoF16Scale) {
  Lab lab([](const std::string& /*backend*/, const Op& op) {
    return Ways{{"plan", op.moments() == core::Moments::kRaw || op.half_scale ? 0.1 : 10}};
  });
  const Rig rig(lab.context(), "bottleneck n=2 c=8 h=4 w=4 width=8 stride=2 dtype=f16");
  EXPECT_GT(lab.count(Lab::Event::kOffer, "moments=centred"), 0);
  EXPECT_EQ(lab.count(Lab::Event::kOffer, "moments=raw") + lab.count(Lab::Event::kOffer, "scale=f16"), 0);
}

TEST(FlatData, AConstantBatchGivesExactlyTheBias) {
  Rig rig(reference_context(), "batchnorm n=3 c=1 h=5 w=7 dtype=f16");
  rig.fill("x", 1234);
  rig.fill("bn.bias", 0.25);
  rig.forward(true);
  EXPECT_THAT(rig.get("y"), Each(0.25));
}

TEST(FlatData, TheGramFormTakesAConstantInput) {
  Lab lab(everything);
  const Context context = lab.context({.tune = false});
  const std::string block = "bottleneck n=8 c=256 h=14 w=14 width=64 dtype=";
  Rig gram(context, block + "f16"), exact(reference_context(), block + "f64");
  ASSERT_THAT(gram.plan().report().schedules.at(0).schedule, HasSubstr("Gram"));
  gram.fill("conv2.weight", 0);
  gram.fill("bn2.weight", 1);
  gram.fill("bn2.bias", 1.7);
  exact.copy_inputs(gram);
  gram.forward(true);
  exact.forward();
  EXPECT_LT(relative_error(gram.get("y"), exact.get("y")), 1e-3);
  EXPECT_EQ(context.check_summary().range_warnings, 0);
}

// The graph backend runs each batch norm as one op, with the residue that cuDNN's leave.
class Residue : public testing::Test {
 protected:
  LayerCheck check(const std::string& nodes, const PlantedFault& fault = {}) {
    const Spec spec = parse_spec("network n=3 c=8 h=4 w=4 dtype=f32; " + nodes);
    TensorFile inputs = generate_inputs(spec, 1);
    HostTensor& x = inputs.tensors.at("x");
    for (std::int64_t i = 0; i < element_count(x.shape); ++i) core::store(x.bytes.data(), x.dtype, i, 2.5);
    LayerCheckOptions options;
    options.contexts = {
        lab.context({.backend = BackendChoice::kGraph, .on_mismatch = OnMismatch::kLog, .fault = fault})};
    return check_layer(spec, inputs, options);
  }

  Lab lab{[](const std::string& backend, const Op& op) {
    if (backend != "graph") return everything(backend, op);
    if (op.kind == core::OpKind::kNorm) return Ways{{"plan", 1, Flaw::kLeavesResidue}};
    return op.moments() == core::Moments::kNone ? everything(backend, op) : Ways{};
  }};
};

TEST_F(Residue, BesideAZeroBiasIsNoFailureAndSkipsNothing) {
  for (const char* nodes :
       {"batchnorm name=a affine=0", "batchnorm name=a; batchnorm name=b affine=0 running=0",
        "conv name=a k=8 r=1; batchnorm name=b affine=0; activation act=relu; conv name=c k=8 r=1; add "
        "in=c,b"}) {
    SCOPED_TRACE(nodes);
    const LayerCheck result = check(nodes);
    const BackendCheck& graph = result.backends.front();
    ASSERT_THAT(graph.results.tensors.at("y").bytes, testing::Not(testing::Each(std::byte{})))
        << "No residue is left.";
    EXPECT_TRUE(result.passed) << result;
    EXPECT_GT(graph.ops.regions, 0);
    EXPECT_EQ(graph.ops.skipped, 0);
  }
}

TEST_F(Residue, HidesNoWrongWiring) {
  const LayerCheck result = check("batchnorm name=a", {PlantedFault::Kind::kWrongWiring});
  EXPECT_GT(result.backends.front().ops.mismatches, 0);
}

class Range : public testing::Test {
 protected:
  Context open(bool half_scale, const PlantedFault& fault = {}) {
    lab.script = raw_sums_only(half_scale);
    return lab.context(
        {.backend = BackendChoice::kLegacy,
         .log = [this](LogLevel /*level*/, const std::string& message) { warnings.push_back(message); },
         .fault = fault});
  }

  static constexpr const char* kNorm = "batchnorm n=2 c=4 h=9 w=7 dtype=f16";
  Lab lab{everything};
  std::vector<std::string> warnings;
};

TEST_F(Range, IsCountedAndWarnedOfOnce) {
  const Context context = open(false);
  Rig rig(context, kNorm);
  rig.forward(true);
  EXPECT_EQ(context.check_summary().range_warnings, 0);
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return x[i] + (i % 4 == 2 ? 300 : 0); });
  rig.forward(true);
  rig.forward(true);
  EXPECT_EQ(context.check_summary().range_warnings, 2);
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("bn"), HasSubstr("channel 2"), HasSubstr("auto"))));
}

TEST_F(Range, IsReportedAtTheNextCallWithoutACheck) {
  Rig rig(open(false), kNorm);
  rig.fill("x", 5);
  rig.forward();
  rig.backward();
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("standard deviations")));
}

TEST_F(Range, IsReportedInTheSummaryWithoutACheck) {
  const Context context = open(false);
  Rig rig(context, kNorm);
  rig.fill("x", 5);
  rig.forward();
  EXPECT_EQ(context.check_summary().range_warnings, 1);
}

TEST_F(Range, AnF16ScaleStaysFiniteBeyondIt) {
  for (const auto& [x, weight] : {std::pair{5.0, 1.0}, {3000.0, 1.0}, {0.0, 1000.0}}) {
    SCOPED_TRACE(x);
    const Context context = open(true);
    Rig rig(context, kNorm);
    rig.fill("x", x);
    rig.fill("bn.weight", weight);
    rig.forward(true);
    for (const char* name : {"y", "bn.running_mean", "bn.running_var"})
      EXPECT_TRUE(std::ranges::all_of(rig.get(name), [](double value) { return std::isfinite(value); }))
          << name;
    EXPECT_EQ(context.check_summary().range_warnings, 1);
  }
}

TEST_F(Range, ASecondRunThatFailsBeyondItIsCountedAndIsNoMismatch) {
  const Context context = open(true);
  lab.script = [](const std::string& backend, const Op& op) {
    if (op.kind != core::OpKind::kTail || backend == "native") return raw_sums_only(true)(backend, op);
    return op.half_scale ? Ways{{"plan", 1, backend == "graph" ? Flaw::kBorderRow : Flaw::kNone}} : Ways{};
  };
  lab.flaws_show = false;
  Rig rig(context, "batchnorm n=2 c=1 h=9 w=7 dtype=f16");
  rig.forward(true);
  lab.flaws_show = true;
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }), HasSubstr("graph is wrong"));
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return x[i] + 20; });
  rig.forward(true);
  EXPECT_EQ(context.check_summary().out_of_range, 1);
  EXPECT_EQ(context.check_summary().mismatches, 1);
  rig.set("x", x);
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }), HasSubstr("graph is wrong"));
}

TEST_F(Range, LeavingItSuspendsTheAuditForThatStepAlone) {
  const Context context = open(true, {PlantedFault::Kind::kWrongWiring});
  lab.script = [](const std::string& backend, const Op& op) {
    return backend == "legacy" ? raw_sums_only(true)("native", op) : basic_ops(backend, op);
  };
  Rig rig(context, kNorm);
  const Values x = rig.get("x");
  rig.fill("x", 5);
  rig.forward(true);
  rig.backward(true);
  EXPECT_EQ(context.check_summary().skipped, 2);
  rig.set("x", x);
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }), HasSubstr("plain schedule"));
}

}  // namespace
}  // namespace twinfuse::test
