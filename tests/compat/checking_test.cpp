// The check during training.
#include <gmock/gmock.h>

#include <cmath>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "io/scratch_folder.hpp"
#include "ops/decompose.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using core::Op;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kSpec = "convbn n=2 c=4 h=6 w=6 k=8 r=3 pad=1 act=relu";

// Both APIs convolve, legacy in two ways, and native does the rest. The flaws are in the forward convolution.
Script two_apis(Flaw of_legacy = Flaw::kNone, Flaw of_graph = Flaw::kNone) {
  return [=](const std::string& backend, const Op& op) {
    if (!op.is_convolution()) return basic_ops(backend, op);
    if (backend == "native" || core::decompose(op)) return Ways{};
    const Flaw flaw = backend == "legacy" ? of_legacy : of_graph;
    return Ways{{"first", 1, op.kind == kConv ? flaw : Flaw::kNone}, {"second", 9}};
  };
}

PairCount pair_of(const Context& context, const std::string& backend, const std::string& other) {
  for (const PairCount& pair : context.check_summary().pairs) {
    if (pair.backend == backend && pair.other_backend == other) return pair;
  }
  return {};
}

void checked_step(const Rig& rig) {
  rig.forward(true);
  rig.backward(true);
}

class Check : public testing::Test {
 protected:
  Context open(OnMismatch on_mismatch = OnMismatch::kThrow) {
    return lab.context({.backend = BackendChoice::kLegacy,
                        .check_every = 1,
                        .on_mismatch = on_mismatch,
                        .log = [this](LogLevel level, const std::string& message) {
                          if (level == LogLevel::kWarning) warnings.push_back(message);
                        }});
  }

  // Its plans, and those that check them, were right in admission and go wrong from now on.
  Rig gone_wrong(const Context& context) {
    lab.flaws_show = false;
    Rig rig(context, kSpec);
    rig.forward(true);
    right_y = rig.get("y");
    lab.flaws_show = true;
    return rig;
  }

  Lab lab{two_apis()};
  std::vector<std::string> warnings;
  Values right_y;
};

TEST_F(Check, ComparesAWholeBlockWhoseOnlyWayIsSlowOrCompiles) {
  const std::map<std::string, Way> only{{"native", {.tier = core::Tier::kLastResort}},
                                        {"graph", {.compiles = true}}};
  for (const auto& [backend, way] : only) {
    lab.script = with_ways(core::OpKind::kWeightGrad, {{backend, {way}}});
    const Context context = lab.context({.backend = BackendChoice::kGraph, .check_every = 1});
    checked_step(Rig(context, kSpec));
    EXPECT_EQ(context.check_summary().regions, 2) << backend;
  }
}

TEST_F(Check, CountsEveryKernelByPair) {
  for (const BackendChoice choice : {BackendChoice::kLegacy, BackendChoice::kGraph}) {
    const std::string own(to_string(choice)), other = own == "legacy" ? "graph" : "legacy";
    const Context context = lab.context({.backend = choice});
    const Rig rig(context, kSpec);
    rig.forward();
    EXPECT_EQ(context.check_summary().comparisons, 0);
    checked_step(rig);
    std::int64_t kernels = 0;
    for (const OpReport& op : rig.plan().report().ops) kernels += std::ssize(op.runs);
    EXPECT_EQ(context.check_summary().comparisons, kernels);
    EXPECT_EQ(context.check_summary().skipped, 0);
    EXPECT_EQ(pair_of(context, own, other).convolutions, 3);
    EXPECT_EQ(pair_of(context, "native", "oracle").comparisons, kernels - 3);
    EXPECT_EQ(pair_of(context, "native", "oracle").convolutions, 0);
  }
}

TEST_F(Check, ComparesNativeWithAnApiThatHasTheOp) {
  lab.script = with_ways(kConv, {{"native", {Way{}}}, {"graph", {Way{}}}});
  const Context context = lab.context({.tune = false});
  Rig(context, kSpec).forward(true);
  EXPECT_EQ(pair_of(context, "native", "graph").convolutions, 1);
  EXPECT_EQ(pair_of(context, "native", "legacy").comparisons, 0);
}

TEST_F(Check, DoesNotCreditAnApiWithAConvolutionThatNativeDid) {
  lab.script = [](const std::string& backend, const Op& op) {
    if (backend == "native") return basic_ops(backend, op);
    return (backend == "legacy" ? op.kind == kConv : op.kind == core::OpKind::kStats) ? Ways{Way{}} : Ways{};
  };
  const Context context = open();
  Rig(context, kSpec).forward(true);
  EXPECT_EQ(pair_of(context, "legacy", "graph").convolutions, 0);
  EXPECT_EQ(pair_of(context, "legacy", "oracle").convolutions, 1);
}

TEST_F(Check, PrefersATwinThatCompilesNothing) {
  const Way compiled{.compiles = true};
  lab.script = with_ways(kConv, {{"native", {Way{}}}, {"graph", {compiled}}, {"legacy", {Way{}}}});
  const Context mixed = lab.context({.tune = false});
  Rig(mixed, kSpec).forward(true);
  EXPECT_EQ(pair_of(mixed, "native", "legacy").convolutions, 1);
  EXPECT_EQ(lab.count(Lab::Event::kBuild, "graph/"), 0);

  const Context legacy = open();
  Rig(legacy, kSpec).forward(true);
  EXPECT_EQ(pair_of(legacy, "legacy", "graph").convolutions, 1);
}

TEST_F(Check, HoldsOurOwnKernelAgainstTheDefinitionRatherThanASlowTwin) {
  const Way slow{.tier = core::Tier::kUnfused};
  lab.script = with_ways(core::OpKind::kTail, {{"native", {Way{}}}, {"legacy", {slow}}});
  const Context context = lab.context({.tune = false});
  Rig(context, kSpec).forward(true);
  EXPECT_EQ(pair_of(context, "native", "oracle").comparisons, context.check_summary().comparisons);
  EXPECT_EQ(context.check_summary().skipped, 0);
}

// The wide tensor has 4 MiB, so that it would not fit in the margin of the check's scratch memory.
TEST_F(Check, ReadsNoSecondResultWhereTheDefinitionStandsInForOne) {
  lab.script = [](const std::string& backend, const Op& op) {
    return backend == "native" && op.has_slices() ? Ways{Way{}} : basic_ops(backend, op);
  };
  const Context context = open();
  Rig(context, "network n=1 c=8 h=64 w=64; conv name=a k=248 r=1; concat in=x,a").forward(true);
  EXPECT_GT(lab.count(Lab::Event::kRun, "native/plan copy"), 0);
  EXPECT_EQ(pair_of(context, "native", "oracle").comparisons, context.check_summary().comparisons);
  EXPECT_EQ(context.check_summary().skipped, 0);
}

TEST_F(Check, AMismatchSaysWhereAndWhat) {
  lab.script = two_apis(Flaw::kBorderRow);
  const Context context = open();
  Rig rig = gone_wrong(context);
  // Now the convolution gives 4 times the number of filter taps inside the image.
  rig.fill("x", 1);
  rig.fill("conv.weight", 1);
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }),
              AllOf(HasSubstr("layer conv"), HasSubstr("conv_forward"), HasSubstr("y[0, 5, ")));
  ASSERT_EQ(context.check_summary().mismatches, 1);
  const Mismatch mismatch = context.check_summary().first_mismatches.at(0);
  EXPECT_EQ(mismatch.layer, "conv");
  EXPECT_THAT(mismatch.op, testing::StartsWith("conv_forward n=2 c=4 h=6 w=6"));
  EXPECT_EQ(mismatch.tensor, "y");
  EXPECT_EQ(mismatch.index, (Shape{0, 5, 1, 0}));
  EXPECT_EQ(mismatch.backend + "/" + mismatch.plan, "legacy/first");
  EXPECT_EQ(mismatch.value, 0);
  EXPECT_EQ(mismatch.other_backend, "graph");
  EXPECT_EQ(mismatch.other_value, 24);
  EXPECT_EQ(mismatch.culprit, "legacy");
}

TEST_F(Check, BlamesTheSideThatIsWrong) {
  const auto culprit = [&](Flaw of_legacy, Flaw of_graph) {
    lab.script = two_apis(of_legacy, of_graph);
    const Context context = open(OnMismatch::kLog);
    gone_wrong(context).forward(true);
    return context.check_summary().first_mismatches.at(0).culprit;
  };
  EXPECT_EQ(culprit(Flaw::kOnePercentOff, Flaw::kNone), "legacy");
  EXPECT_EQ(culprit(Flaw::kNone, Flaw::kOnePercentOff), "graph");
  EXPECT_EQ(culprit(Flaw::kNone, Flaw::kUnwrittenElement), "graph");
  EXPECT_EQ(culprit(Flaw::kBorderRow, Flaw::kOnePercentOff), "both");
}

TEST_F(Check, TheOracleCatchesABiasedVariance) {
  lab.script = with_ways(core::OpKind::kFinalize, {{"native", {{"biased", 1, Flaw::kBiasedVariance}}}});
  const Rig rig = gone_wrong(open());
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }),
              AllOf(HasSubstr("layer bn"), HasSubstr("running_var["), HasSubstr("oracle")));
}

TEST_F(Check, LoggingChangesNothing) {
  lab.script = two_apis(Flaw::kBorderRow);
  const Rig rig = gone_wrong(open(OnMismatch::kLog));
  rig.forward();
  const Values wrong_y = rig.get("y");
  rig.forward(true);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("layer conv")));
  EXPECT_NE(wrong_y, right_y);
  EXPECT_EQ(rig.get("y"), wrong_y);
  EXPECT_FALSE(rig.plan().outdated());
}

TEST_F(Check, BanningGoesOnWithTheRightResultAndAnotherPlan) {
  lab.script = two_apis(Flaw::kBorderRow);
  const Context context = open(OnMismatch::kBan);
  const Rig rig = gone_wrong(context), bystander(context, "batchnorm n=2 c=4 h=3 w=3");
  EXPECT_FALSE(rig.plan().outdated());
  rig.forward(true);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("banned")));
  EXPECT_EQ(rig.get("y"), right_y);
  EXPECT_TRUE(rig.plan().outdated());
  EXPECT_FALSE(bystander.plan().outdated());

  lab.flaws_show = false;  // So that only the ban keeps it out.
  const Rig again(context, kSpec);
  EXPECT_EQ(runner(again.plan(), kConv), "legacy/second");
  EXPECT_EQ(rejection(again.plan(), "legacy/first").verdict, Verdict::kBanned);
  EXPECT_FALSE(again.plan().outdated());
}

TEST_F(Check, ABanEndsWithItsContext) {
  const ScratchFolder folder;
  const ContextOptions options{.backend = BackendChoice::kLegacy,
                               .check_every = 1,
                               .on_mismatch = OnMismatch::kBan,
                               .cache_directory = folder / "cache"};
  lab.script = two_apis(Flaw::kBorderRow);
  const Context context = lab.context(options);
  gone_wrong(context).forward(true);
  lab.flaws_show = false;
  EXPECT_EQ(runner(Rig(context, kSpec).plan(), kConv), "legacy/second");
  EXPECT_EQ(runner(Rig(lab.context(options), kSpec).plan(), kConv), "legacy/first");
}

TEST_F(Check, ABanIsReportedWhenItMakesAFusedPlanTheFastest) {
  lab.script = [](const std::string& backend, const Op& op) {
    if (op.kind != kConv || backend != "graph") return two_apis(Flaw::kBorderRow)(backend, op);
    return core::decompose(op) ? Ways{{"fused", 15}} : Ways{};
  };
  const Context context = lab.context({.check_every = 1, .on_mismatch = OnMismatch::kBan});
  gone_wrong(context).forward(true);
  const Rig again(context, kSpec);
  EXPECT_EQ(runner(again.plan(), kConv), "graph/fused");
  EXPECT_EQ(rejection(again.plan(), "legacy/first").verdict, Verdict::kBanned);
}

TEST_F(Check, TheReportListsEachBanOfOneBackend) {
  lab.script = with_ways(
      kConv, {{"legacy", {{"first", 1, Flaw::kBorderRow}, {"second", 2, Flaw::kBorderRow}, {"third", 3}}}});
  const Context context = open(OnMismatch::kBan);
  for (int ban = 0; ban < 2; ++ban) gone_wrong(context).forward(true);
  EXPECT_THAT(core::text(Rig(context, kSpec).plan().report()),
              AllOf(ContainsRegex("banned [^\n]*: first"), ContainsRegex("banned [^\n]*: second")));
}

TEST_F(Check, BanningTheSecondRunLeavesTheLivePlanAlone) {
  lab.script = two_apis(Flaw::kNone, Flaw::kBorderRow);
  const Context context = open(OnMismatch::kBan);
  const Rig rig = gone_wrong(context);
  rig.forward(true);
  EXPECT_EQ(rig.get("y"), right_y);
  EXPECT_FALSE(rig.plan().outdated());
  rig.forward(true);
  EXPECT_EQ(context.check_summary().mismatches, 1);
}

TEST_F(Check, AModulePlansAgainAfterABan) {
  lab.script = two_apis(Flaw::kBorderRow);
  const Context context = open(OnMismatch::kBan);
  const Rig rig = gone_wrong(context);
  Module module(context, parse_spec(kSpec).layer);
  module.forward(rig.forward_args().x);
  EXPECT_EQ(runner(module.plan(), kConv), "legacy/first");
  module.forward(rig.forward_args().x);
  EXPECT_EQ(runner(module.plan(), kConv), "legacy/second");
  EXPECT_EQ(context.check_summary().mismatches, 1);
}

TEST_F(Check, AnOverflowIsNoMismatch) {
  const Context context = open();
  Rig rig(context, std::string(kSpec) + " dtype=f16");
  const Values dy = rig.get("dy");
  rig.set("dy", [&](std::size_t i) { return dy[i] < 0 ? -60000 : 60000; });
  checked_step(rig);
  EXPECT_FALSE(std::isfinite(relative_error(rig.get("grad.conv.weight"), Values(8 * 4 * 9, 1))));
  rig.fill("dy", INFINITY);
  checked_step(rig);
  EXPECT_EQ(context.check_summary().mismatches, 0);
  EXPECT_GT(context.check_summary().skipped, 0);
}

TEST_F(Check, IsSkippedWithoutMemoryForItsScratch) {
  const Context context = open();
  const Rig rig(context, kSpec), unchecked(context, kSpec);
  // First there is no room to plan the second way, and later no room to run it.
  for (int round = 0; round < 2; ++round) {
    const CheckSummary before = context.check_summary();
    lab.memory_limit = context.memory_use().bytes;
    checked_step(rig);
    EXPECT_EQ(context.check_summary().comparisons, before.comparisons);
    const std::int64_t skipped = context.check_summary().skipped - before.skipped;
    unchecked.forward();
    unchecked.backward();
    EXPECT_EQ(rig.results(), unchecked.results());

    lab.memory_limit = std::numeric_limits<std::size_t>::max();
    checked_step(rig);
    unchecked.forward();
    EXPECT_GT(skipped, 0);
    const int audits =
        round == 0 ? 2 : 1;  // Of both passes in the first step, and of one in each later step.
    EXPECT_EQ(context.check_summary().comparisons, before.comparisons + skipped - audits);
  }
  EXPECT_EQ(pair_of(context, "legacy", "graph").convolutions, 6);
}

}  // namespace
}  // namespace twinfuse::test
