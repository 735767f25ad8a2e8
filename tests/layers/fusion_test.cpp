// The Gram form and fusion across members, through whole plans. In f64, so that any miswiring shows.
#include <gmock/gmock.h>

#include <array>
#include <regex>
#include <set>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "compat/lab.hpp"
#include "io/scratch_folder.hpp"
#include "ops/decompose.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* kBlocks =
    "bottleneck n=2 c=8 h=6 w=6 width=2 dtype=f64; bottleneck width=2; bottleneck width=2";

std::string report_of(const Rig& rig) { return core::text(rig.plan().report()); }

void expect_no_repeats(const std::vector<CandidateReport>& rejected) {
  std::set<std::string> seen;
  for (const CandidateReport& each : rejected) {
    const std::string name =
        core::text(each.op, "; ", each.backend, "/", each.plan, "; ", to_string(each.verdict), each.reason);
    EXPECT_TRUE(seen.insert(name).second) << name;
  }
}

// `backwards` is how often the gradients were added up.
void expect_plain_results(const Rig& rig, const std::string& spec, int backwards = 1) {
  const Rig plain(reference_context(), spec);
  plain.forward();
  plain.backward();
  for (auto [name, values] : plain.results()) {
    for (double& value : values) value *= name.starts_with("grad.") ? backwards : 1;
    EXPECT_THAT(rig.get(name), ::testing::Pointwise(::testing::DoubleNear(1e-8), values)) << name;
  }
}

void expect_a_plain_step(const Rig& rig, const std::string& spec) {
  rig.forward();
  rig.backward();
  expect_plain_results(rig, spec);
}

TEST(Fusion, ChangesNoResultOfAnyPairOfMembers) {
  static constexpr std::array kMembers{"convbn k=8 r=1",
                                       "convbn k=8 r=3 pad=1 act=relu bias=1",
                                       "convbn k=8 r=1 act=relu mode=frozen",
                                       "batchnorm",
                                       "batchnorm act=relu",
                                       "basic",
                                       "basic k=8 stride=2",
                                       "bottleneck width=2",
                                       "bottleneck width=2 stride=2",
                                       "bottleneck width=2 mode=frozen",
                                       "convbias k=8 r=1 act=relu",
                                       "bias act=relu",
                                       "maxpool r=3 stride=2 pad=1"};
  Lab lab(everything);
  const Context mixed = lab.context({.tune = false}),
                graph = lab.context({.backend = BackendChoice::kGraph, .tune = false});
  for (const char* first : kMembers) {
    for (const char* second : kMembers) {
      // The last block's data gradient is there to fuse with the second member.
      const std::string spec =
          core::text(first, " n=2 c=8 h=9 w=8 dtype=f64; ", second, "; bottleneck width=2");
      SCOPED_TRACE(spec);
      for (const Context* context : {&mixed, &graph})
        expect_a_plain_step(Rig(*context, spec, {.single_backward = true}), spec);
    }
  }
}

TEST(Fusion, OfOneApiOnlyGraphsDataGradientTakesTheMaskOfAnotherBlock) {
  Lab lab(everything);
  for (const BackendChoice backend : {BackendChoice::kGraph, BackendChoice::kLegacy}) {
    const Rig rig(lab.context({.backend = backend, .tune = false, .check_every = 1}), kBlocks);
    rig.forward(true);
    rig.backward(true);
    expect_plain_results(rig, kBlocks);
    const std::string report = report_of(rig);
    EXPECT_EQ(std::regex_search(report, std::regex("data_grad\\+add n[^\n]* gate=bits")),
              backend == BackendChoice::kGraph)
        << report;
    EXPECT_THAT(report, Not(HasSubstr("data_grad+add+bn_sums")));
  }
}

// The report of a checked step in which each fusion wins, and which gives the plain results. Without `tune`,
// the fewest bytes win.
std::string report_of_fused(const std::string& nodes, bool tune = true) {
  const std::string spec = "network n=2 c=16 h=5 w=5 dtype=f64; " + nodes;
  SCOPED_TRACE(spec);
  Lab lab([](const std::string& /*backend*/, const core::Op& op) {
    if (op.kind == core::OpKind::kNorm) return Ways{{.microseconds = 100}};
    if (op.kind == core::OpKind::kCopy && op.shape.rows() == 1) return Ways{{.microseconds = 1}};
    const bool is_half =
        op.kind == core::OpKind::kBnApply || (op.kind == core::OpKind::kTail && op.shape.c == 8);
    return Ways{{.microseconds = is_half ? 5.0 : 10.0}};
  });
  const Rig rig(lab.context({.tune = tune, .check_every = 1}), spec);
  rig.forward(true);
  rig.backward(true);
  expect_plain_results(rig, spec);
  return report_of(rig);
}

TEST(Fusion, WritesNeitherTheInputOfASqueezeExciteNorItsGradient) {
  for (const char* normed : {"batchnorm name=a", "batchnorm name=n; activation name=a act=silu"}) {
    EXPECT_THAT(
        report_of_fused(core::text(normed, "; avgpool; linear name=l k=16; activation name=s act=sigmoid; ",
                                   "multiply in=a,s; conv name=c k=8 r=1")),
        ::testing::AllOf(HasSubstr("prologue+avg_pool "), HasSubstr("prologue+factor_grad "),
                         HasSubstr("excite_grad+tail_grad "), Not(HasSubstr("avg_pool_grad"))));
  }
}

TEST(Fusion, TakesANormsGradientSumsInThePassForItsSqueezeExcite) {
  for (const char* act : {"relu", "silu", "hardswish"}) {
    EXPECT_THAT(
        report_of_fused(
            core::text("batchnorm name=n; activation name=a act=", act, "; avgpool; linear name=l k=16; ",
                       "activation name=s act=sigmoid; multiply in=a,s; conv name=c k=8 r=1"),
            false),
        ::testing::AllOf(HasSubstr(": plane_sums "), HasSubstr(": excited_sums "),
                         HasSubstr(": excite_grad+bn_apply "), Not(HasSubstr("tail_grad"))));
  }
}

TEST(Fusion, GivesASqueezeExcitedBottleneckOnePassOverItsResult) {
  const std::string report = report_of_fused(
      "conv name=a k=8 r=1; batchnorm name=b; activation act=relu; conv name=c k=24 r=1 bias=1; batchnorm "
      "name=d; avgpool; "
      "linear name=l k=24; activation name=s act=sigmoid; multiply name=e in=d,s; conv name=f in=x k=24 r=1; "
      "batchnorm name=g; add in=e,g; activation act=relu",
      false);
  EXPECT_THAT(report,
              ::testing::AllOf(HasSubstr("avg_pool+relative n=2 c=8 "), Not(HasSubstr("avg_pool n=2 c=24")),
                               HasSubstr("tail+multiply+scaled_add+relu "), HasSubstr(": plane_sums "),
                               HasSubstr("(excite_grad+bn_apply)>data_grad")));
}

TEST(Fusion, TakesTheStatisticsOfASumInItsConvolution) {
  EXPECT_THAT(report_of_fused("conv name=a k=16 r=1; add name=b in=a,x; batchnorm name=c; activation "
                              "act=relu; conv name=d k=16 r=1; add in=d,b"),
              HasSubstr("conv_forward+add+stats"));
}

TEST(Fusion, CopiesNoPartOfASplitThatGoesIntoAConcatenation) {
  const auto report = [](const char* activation, const char* parts) {
    return report_of_fused(
        core::text("conv name=a k=16 r=1; batchnorm name=b; activation name=c act=", activation,
                   "; slice name=d k=8; slice name=e in=c first=8 k=8; conv name=f k=8 r=1; "
                   "batchnorm name=g; concat name=h in=",
                   parts, "; conv name=i k=8 r=1"));
  };
  const auto no_copy = Not(HasSubstr(": copy n=2"));
  for (const char* activation : {"silu", "relu6", "relu"}) {
    EXPECT_THAT(report(activation, "d,g"), no_copy);
    // In these, the parts' gradients have to be brought together.
    for (const char* parts : {"d,e,g", "g,e,d"}) {
      const std::string both = report(activation, parts);
      EXPECT_THAT(both.substr(0, both.find("\nbackward")), no_copy);
    }
  }
}

TEST(Fusion, KeepsApartTwoTensorsThatExchangeChannels) {
  const std::string two =
      "conv name=a k=16 r=1; conv name=b in=x k=16 r=1; slice name=c in=a k=8; slice name=d in=b first=8 "
      "k=8; concat name=e in=c,d; ";
  for (const std::string& nodes :
       {two + "conv name=f k=8 r=1",
        two + "slice name=f in=b k=8; slice name=g in=a first=8 k=8; concat name=h in=f,g; conv name=i k=8 "
              "r=1; conv name=j in=e k=8 r=1; add in=i,j"})
    EXPECT_THAT(report_of_fused(nodes), HasSubstr(": copy "));
}

TEST(Fusion, LeavesAPreActivationBlockNoPassForItsSums) {
  EXPECT_THAT(
      report_of_fused("conv name=h k=16 r=1; batchnorm name=b; activation act=relu; conv name=c k=16 r=1; "
                      "add in=c,h; conv name=d k=8 r=1"),
      ::testing::AllOf(HasSubstr("conv_forward+add "), HasSubstr("bn_apply+add "),
                       Not(HasSubstr("copy_grad"))));
}

TEST(Fusion, LeavesAGradientThatIsAddedToASlice) {
  for (const char* nodes :
       {"slice first=8 k=8; batchnorm name=b; activation act=relu; conv name=c k=16 r=3 pad=1; add in=c,x",
        "conv name=h k=16 r=1; slice first=8 k=8; batchnorm name=b; activation act=relu; conv name=c k=8 "
        "r=1; "
        "concat in=h,c",
        "conv name=h k=16 r=1; batchnorm name=a; slice k=8; avgpool; linear name=l k=16; multiply in=a,l; "
        "add in=@6,h"})
    EXPECT_THAT(report_of_fused(nodes), ::testing::ContainsRegex(": add [^\n]* y_from="));
}

TEST(Fusion, SurvivesASecondBackwardThatAccumulates) {
  Lab lab(everything);
  const Rig rig(lab.context({.tune = false}), kBlocks);
  ASSERT_THAT(report_of(rig), ::testing::AllOf(HasSubstr("Gram"),
                                               ::testing::ContainsRegex("data_grad\\+add[^\n]* gate=bits")));
  rig.forward();
  rig.backward();
  BackwardArgs args = rig.backward_args();
  args.accumulate = true;
  rig.plan().backward(args);
  expect_plain_results(rig, kBlocks, 2);
}

TEST(Fusion, IsFollowedAtAnotherSize) {
  Lab lab(everything);
  const Context context = lab.context();
  const std::string rest = " c=8 w=6 dtype=f64; basic; maxpool r=2";
  const Rig tuned(context, "basic n=2 h=6" + rest);
  lab.forget();
  const Rig following(context, "basic n=3 h=5" + rest);
  EXPECT_EQ(lab.timings, 0);
  EXPECT_EQ(following.plan().report().ops.size(), tuned.plan().report().ops.size());
  expect_a_plain_step(following, "basic n=3 h=5" + rest);
}

TEST(Fusion, WithinABlockHasToWinByMoreThanNoise) {
  const auto schedule = [](double microseconds) {
    Lab lab([=](const std::string& /*backend*/, const core::Op& op) {
      return Ways{{.microseconds = op.kind == core::OpKind::kBnApply ? microseconds : 10}};
    });
    return Rig(lab.context(), "basic n=2 c=8 h=4 w=4").plan().report().schedules.at(0).schedule;
  };
  EXPECT_THAT(schedule(9), Not(HasSubstr("gradient sums")));
  EXPECT_THAT(schedule(7), HasSubstr("gradient sums"));
}

TEST(Fusion, TakesSumsThatPayOnlyWithTheReaderOfTheirGradient) {
  const auto report = [](double applying) {
    Lab lab([=](const std::string& /*backend*/, const core::Op& op) {
      const bool slow = op.kind == core::OpKind::kBnApply || op.kind == core::OpKind::kNorm;
      return Ways{{.microseconds = op.attached.bn_apply != core::Made::kNo ? applying : slow ? 30.0 : 10.0}};
    });
    return report_of(Rig(lab.context(),
                         "network n=2 c=3 h=6 w=6; conv name=a k=8 r=3; batchnorm name=b; activation "
                         "act=silu; conv name=c k=8 r=3",
                         {.input_gradient = false}));
  };
  EXPECT_THAT(report(12),
              ::testing::AllOf(HasSubstr("data_grad+bn_sums"), HasSubstr("(bn_apply)>weight_grad")));
  EXPECT_THAT(report(25), Not(HasSubstr("data_grad+bn_sums")));
}

TEST(Fusion, LeavesMembersApartForReplays) {
  const ScratchFolder folder;
  Lab lab(everything);
  const Rig rig(lab.context({.tune = false, .replay_directory = folder / "files"}), kBlocks);
  EXPECT_THAT(report_of(rig), Not(::testing::ContainsRegex("data_grad\\+add[^\n]* gate=bits")));
}

constexpr const char* kThreeBlocks =
    "bottleneck n=2 c=8 h=6 w=6 width=2; bottleneck width=2; bottleneck width=2";

// Native runs every op, and the one that `flawed` describes wrongly. Until then, notes the fused
// convolutions.
Script with_one_flawed(const std::string& flawed, std::set<std::string>& fused) {
  return [&](const std::string& backend, const core::Op& op) {
    if (backend != "native") return Ways{};
    const bool forward = op.kind == kConv;
    if ((forward || op.kind == core::OpKind::kDataGrad) && core::decompose(op) && flawed.empty())
      fused.insert(core::describe(op));
    // Each fusion wins, so that the groups that build on it are tried too. Only the plan that wins for an
    // op is tried with a finalize attached, so all have one name.
    return core::describe(op) == flawed ? Ways{{"flawed", 1, forward ? Flaw::kBorderRow : Flaw::kSpoilsDx}}
                                        : Ways{{"flawed", op.kind == core::OpKind::kBnApply ? 5.0 : 10.0}};
  };
}

// Whether the op is then split, the block takes another schedule, or two members stay apart.
TEST(Fusion, ReportsAnyFusedConvolutionThatFailsAdmissionAlsoFromTheCache) {
  std::set<std::string> fused;
  std::string flawed;
  Lab lab(with_one_flawed(flawed, fused));
  const Rig surveyed(lab.context(), kThreeBlocks);
  ASSERT_GT(fused.size(), 5);
  for (const std::string& op : fused) {
    flawed = op;
    const ScratchFolder folder;
    for (const char* cache : {"empty", "warm"}) {
      const Context context =
          lab.context({.cache_directory = folder / "", .log = [](LogLevel, const std::string&) {}});
      const PlanReport report = Rig(context, kThreeBlocks).plan().report();
      EXPECT_TRUE(::testing::Value(core::text(report), ::testing::ContainsRegex("wrong [^\n]*flawed")))
          << cache << ": " << op;
      for (const ScheduleReport& each : report.schedules) expect_no_repeats(each.rejected);
      for (const OpReport& each : report.ops) expect_no_repeats(each.rejected);
    }
  }
}

TEST(Fusion, ReportsTheBanOfAnyFusedConvolutionOnceInAList) {
  const std::string spec = kThreeBlocks;
  std::set<std::string> fused;
  std::string flawed;
  Lab lab(with_one_flawed(flawed, fused));
  const Rig surveyed(lab.context(), spec);
  int bans = 0;
  for (const std::string& op : fused) {
    flawed = op;
    lab.flaws_show = false;
    const Context context = lab.context(
        {.check_every = 1, .on_mismatch = OnMismatch::kBan, .log = [](LogLevel, const std::string&) {}});
    const Rig rig(context, spec);
    lab.flaws_show = true;
    rig.forward(true);
    rig.backward(true);
    if (!rig.plan().outdated()) continue;
    ++bans;
    lab.flaws_show = false;
    const PlanReport report = Rig(context, spec).plan().report();
    EXPECT_THAT(core::text(report), ::testing::ContainsRegex("banned [^\n]*flawed")) << op;
    for (const ScheduleReport& each : report.schedules) expect_no_repeats(each.rejected);
    for (const OpReport& each : report.ops) expect_no_repeats(each.rejected);
  }
  EXPECT_GT(bans, 5);
}

TEST(Fusion, GivesWayWhenARecordedGramFormCannotRun) {
  const ScratchFolder folder;
  bool gram_runs = true;
  Lab lab([&](const std::string& /*backend*/, const core::Op& op) {
    if (op.is_gram() && !gram_runs) return Ways{};
    const bool wide_gradient =
        op.shape.c == 8 && (op.kind == core::OpKind::kTailGrad || op.kind == core::OpKind::kBnApply);
    return Ways{{.microseconds = wide_gradient ? 1000.0 : 10.0}};
  });
  const ContextOptions options{.cache_directory = folder / "files"};
  const Context first = lab.context(options);
  ASSERT_THAT(report_of(Rig(first, kBlocks)), HasSubstr("Gram"));
  gram_runs = false;
  std::string resized = kBlocks;
  resized.replace(resized.find("n=2"), 3, "n=3");
  for (const auto& [context, spec] :
       {std::pair{lab.context(options), std::string(kBlocks)}, {first, resized}}) {
    const Rig rig(context, spec);
    EXPECT_THAT(rig.plan().report().schedules.at(0).schedule, Not(HasSubstr("Gram")));
    expect_a_plain_step(rig, spec);
  }
}

}  // namespace
}  // namespace twinfuse::test
