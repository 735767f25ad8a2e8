// Admission, timing and the rules on which backend may run what.
#include <gmock/gmock.h>

#include "compat/lab.hpp"
#include "io/scratch_folder.hpp"
#include "ops/decompose.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using core::Op;
using core::OpKind;
using core::Tier;
using testing::AllOf;
using testing::HasSubstr;
using Event = Lab::Event;

constexpr std::size_t kMebibyte = std::size_t{1} << 20;

Plan plan_on(const Context& context, const InputShape& input = {2, 6, 6}, const PlanOptions& options = {}) {
  const ConvBn layer(
      {.in_channels = 4, .out_channels = 8, .kernel = 3, .padding = 1, .activation = Activation::kRelu});
  return context.plan(layer, input, options);
}

TEST(Admission, DropsAFlawedPlanAndKeepsTheReason) {
  struct Case {
    OpKind kind;
    Flaw flaw;
    Verdict verdict;
    const char* reason;
  };
  for (const Case& each : {Case{kConv, Flaw::kRefusesToBuild, Verdict::kRefused, "refused at build"},
                           Case{kConv, Flaw::kRefusesToRun, Verdict::kRefused, "refused at run"},
                           Case{kConv, Flaw::kBorderRow, Verdict::kWrong, "y[0, 5, "},
                           Case{kConv, Flaw::kOnePercentOff, Verdict::kWrong, "y["},
                           Case{kConv, Flaw::kUnwrittenElement, Verdict::kWrong, "y[1, 0, 0, 0]"},
                           Case{kConv, Flaw::kSwallowsNan, Verdict::kWrong, "hides a NaN"},
                           Case{OpKind::kActivationGrad, Flaw::kPassesAtZero, Verdict::kWrong, "dx["},
                           Case{OpKind::kFinalize, Flaw::kBiasedVariance, Verdict::kWrong, "running_var["}}) {
    for (const bool tune : {false, true}) {
      SCOPED_TRACE(testing::Message() << each.reason << ", tune=" << tune);
      Lab lab(with_ways(each.kind, {{"graph", {{"flawed", 1, each.flaw}, {"right", 9}}}}));
      const Plan plan = plan_on(lab.context({.tune = tune}));
      EXPECT_EQ(runner(plan, each.kind), "graph/right");
      EXPECT_EQ(rejection(plan, "graph/flawed").verdict, each.verdict);
      EXPECT_THAT(rejection(plan, "graph/flawed").reason, HasSubstr(each.reason));
      EXPECT_EQ(rejection(plan, "native/").reason, "refused at offer");
    }
  }
}

TEST(Admission, FindsFlawsInAConvolutionTooLargeToDefineInFull) {
  for (const Flaw flaw : {Flaw::kBorderRow, Flaw::kUnwrittenElement}) {
    Lab lab(with_ways(kConv, {{"graph", {{"flawed", 1, flaw}, {"right", 9}}}}));
    EXPECT_EQ(runner(plan_on(lab.context({.tune = false}), {3, 41, 41}), kConv), "graph/right");
  }
}

// On plain noise, so few partial sums stay within the tolerance.
TEST(Admission, DropsAWeightGradientThatRoundsItsPartialSums) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Lab lab(
        with_ways(OpKind::kWeightGrad, {{"graph", {{"rounds", 1, Flaw::kRoundsPartialSums}, {"right", 9}}}}));
    const Plan plan = plan_on(lab.context(), {.n = 12, .h = 8, .w = 8, .dtype = dtype});
    EXPECT_EQ(runner(plan, OpKind::kWeightGrad), "graph/right");
    EXPECT_THAT(rejection(plan, "graph/rounds").reason, HasSubstr("dw["));
  }
}

// There a channel of dy meets one channel of x, and not all of them.
TEST(Admission, DropsADepthwiseWeightGradientThatRoundsItsPartialSums) {
  Lab lab(
      with_ways(OpKind::kWeightGrad, {{"graph", {{"rounds", 1, Flaw::kRoundsPartialSums}, {"right", 9}}}}));
  const Spec spec = parse_spec("convbias n=4 c=288 h=48 w=48 k=288 r=3 pad=1 groups=288 dtype=f16");
  EXPECT_EQ(runner(lab.context().plan(spec.layer, spec.input), OpKind::kWeightGrad), "graph/right");
}

// Each element is within its tolerance.
TEST(Admission, DropsADepthwiseWeightGradientThatIsSlightlyOffEverywhere) {
  Lab lab(with_ways(OpKind::kWeightGrad, {{"graph", {{"off", 1, Flaw::kTwoRoundingsOff}, {"right", 9}}}}));
  const Spec spec = parse_spec("convbias n=4 c=16 h=8 w=8 k=16 r=3 pad=1 groups=16 dtype=f16");
  const Plan plan = lab.context().plan(spec.layer, spec.input);
  EXPECT_EQ(runner(plan, OpKind::kWeightGrad), "graph/right");
  EXPECT_THAT(rejection(plan, "graph/off").reason, HasSubstr("rounds more than its result"));
}

// Rounded parts show only if all of an image's terms have one sign, as they can after an average pool.
TEST(Admission, DropsADepthwiseWeightGradientThatRoundsEachImagesSum) {
  Lab lab(with_ways(OpKind::kWeightGrad, {{"graph", {{"rounds", 1, Flaw::kRoundsEachImage}, {"right", 9}}}}));
  const Spec spec = parse_spec("convbias n=512 c=4 h=28 w=28 k=4 r=3 pad=1 groups=4 dtype=f16");
  EXPECT_EQ(runner(lab.context().plan(spec.layer, spec.input), OpKind::kWeightGrad), "graph/right");
}

TEST(Admission, DemandsTheSameBitsOnlyWhenDeterministic) {
  Lab lab(with_ways(kConv, {{"graph", {{"varies", 1, Flaw::kNotRepeatable}, {"steady", 9}}}}));
  EXPECT_EQ(runner(plan_on(lab.context()), kConv), "graph/varies");
  const Plan plan = plan_on(lab.context({.deterministic = true}));
  EXPECT_EQ(runner(plan, kConv), "graph/steady");
  EXPECT_THAT(rejection(plan, "graph/varies").reason, HasSubstr("two runs differ"));
}

TEST(Admission, AnOpWithNoRightPlanListsEveryRefusal) {
  Lab lab(with_ways(kConv, {{"graph", {{"unbuilt", 1, Flaw::kRefusesToBuild}}},
                            {"legacy", {{"torn", 1, Flaw::kBorderRow}, {"stuck", 1, Flaw::kRefusesToRun}}}}));
  EXPECT_THAT(error_of(ErrorCode::kUnsupported, [&] { plan_on(lab.context()); }),
              AllOf(HasSubstr("layer conv"), HasSubstr("conv_forward"), HasSubstr("refused at offer"),
                    HasSubstr("graph unbuilt"), HasSubstr("refused at build"), HasSubstr("legacy torn"),
                    HasSubstr("y[0, 5, "), HasSubstr("legacy stuck"), HasSubstr("refused at run")));
}

Script three_speeds() {
  return with_ways(kConv, {{"graph", {{"first", 30}, {"second", 20}}}, {"legacy", {{"third", 5}}}});
}

TEST(Timing, TheFastestWins) {
  Lab lab(three_speeds());
  const Plan plan = plan_on(lab.context());
  EXPECT_EQ(runner(plan, kConv), "legacy/third");
  EXPECT_EQ(rejection(plan, "graph/second").verdict, Verdict::kSlower);
  EXPECT_EQ(rejection(plan, "graph/second").microseconds, 20);
  EXPECT_EQ(runner(plan_on(lab.context({.backend = BackendChoice::kGraph})), kConv), "graph/second");
}

TEST(Timing, TheOrderIsFixedWithoutTuningAndWhenDeterministic) {
  const ScratchFolder folder;
  Lab lab(three_speeds());
  plan_on(lab.context({.cache_directory = folder / "cache"}));  // Its winner must not leak into these.
  lab.forget();
  EXPECT_EQ(runner(plan_on(lab.context({.tune = false, .cache_directory = folder / "cache"})), kConv),
            "graph/first");
  EXPECT_EQ(runner(plan_on(lab.context({.deterministic = true, .cache_directory = folder / "cache"})), kConv),
            "graph/first");
  EXPECT_EQ(lab.timings, 0);
}

// One API has the convolution, and the convolution with statistics. Apart, the two take 20 microseconds.
Script fused_statistics(double microseconds, const std::string& api = "graph") {
  return [=](const std::string& backend, const Op& op) {
    if (op.kind != kConv) return basic_ops(backend, op);
    if (backend != api) return Ways{};
    return op.moments() == core::Moments::kNone ? Ways{{"plain", 10}} : Ways{{"fused", microseconds}};
  };
}

TEST(Timing, AFusedPlanWinsOnlyIfItBeatsItsDecomposition) {
  Lab quick(fused_statistics(15)), slow(fused_statistics(25));
  const Plan fused = plan_on(quick.context()), split = plan_on(slow.context());
  EXPECT_EQ(runner(fused, kConv), "graph/fused");
  EXPECT_EQ(runner(fused, OpKind::kStats), "nothing");
  EXPECT_EQ(runner(split, kConv), "graph/plain");
  EXPECT_EQ(runner(split, OpKind::kStats), "native/plan");
  EXPECT_EQ(rejection(split, "graph/fused").verdict, Verdict::kSlower);
}

TEST(Timing, ALastResortIsNotBuiltWhileAnotherPlanIsRight) {
  for (const Flaw flaw : {Flaw::kNone, Flaw::kBorderRow}) {
    Lab lab(with_ways(kConv, {{"graph", {{"usual", 9, flaw}, {"spare", 1, {}, Tier::kLastResort}}}}));
    EXPECT_EQ(runner(plan_on(lab.context()), kConv), flaw == Flaw::kNone ? "graph/usual" : "graph/spare");
    EXPECT_EQ(lab.count(Event::kBuild, "spare") > 0, flaw != Flaw::kNone);
  }
}

TEST(OneApi, LegacyKeepsItsFusedFormHoweverSlow) {
  Lab lab(fused_statistics(500, "legacy"));
  EXPECT_EQ(runner(plan_on(lab.context({.backend = BackendChoice::kLegacy})), kConv), "legacy/fused");
}

TEST(OneApi, TunedGraphDoesNotPoolTwice) {
  Lab lab([](const std::string& backend, const core::Op& op) {
    return backend == "native" || (op.kind == OpKind::kMaxPool && op.mode == Mode::kEval) ? Ways{{}} : Ways{};
  });
  const Spec spec = parse_spec("maxpool n=2 c=8 h=6 w=6 r=2 stride=2");
  const auto pool = [&](BackendChoice backend, bool tune) {
    return runner(lab.context({.backend = backend, .tune = tune}).plan(spec.layer, spec.input),
                  OpKind::kMaxPool);
  };
  EXPECT_EQ(pool(BackendChoice::kGraph, true), "native/plan");
  EXPECT_EQ(pool(BackendChoice::kGraph, false), "graph/plan");
  EXPECT_EQ(pool(BackendChoice::kLegacy, true), "legacy/plan");
}

TEST(OneApi, GraphTakesAFusedPatternOnlyWhereItWinsOrNothingIsTimed) {
  Lab quick(fused_statistics(15)), slow(fused_statistics(25));
  EXPECT_EQ(runner(plan_on(quick.context({.backend = BackendChoice::kGraph})), kConv), "graph/fused");
  EXPECT_EQ(runner(plan_on(slow.context({.backend = BackendChoice::kGraph})), kConv), "graph/plain");
  EXPECT_EQ(runner(plan_on(slow.context({.backend = BackendChoice::kGraph, .tune = false})), kConv),
            "graph/fused");
}

TEST(OneApi, TakesItsFusedFormThenItsOtherCallsThenNative) {
  const auto chosen = [](Flaw fused, Flaw classic) {
    Lab lab(with_ways(kConv, {{"native", {{"gemm", 2}}},
                              {"graph", {{"engine", 1}}},
                              {"legacy", {{"classic", 5, classic, Tier::kUnfused}, {"fused", 9, fused}}}}));
    return runner(plan_on(lab.context({.backend = BackendChoice::kLegacy})), kConv);
  };
  EXPECT_EQ(chosen(Flaw::kNone, Flaw::kNone), "legacy/fused");
  EXPECT_EQ(chosen(Flaw::kBorderRow, Flaw::kNone), "legacy/classic");
  EXPECT_EQ(chosen(Flaw::kBorderRow, Flaw::kRefusesToRun), "native/gemm");
}

TEST(OneApi, NeverBorrowsFromTheOther) {
  for (const BackendChoice choice : {BackendChoice::kLegacy, BackendChoice::kGraph}) {
    const std::string own(to_string(choice)), other = own == "legacy" ? "graph" : "legacy";
    Lab lab([&](const std::string& backend, const Op& op) {
      if (backend != own) return Ways{{"quick", 1}};
      return op.is_convolution() && !core::decompose(op) ? Ways{{"slow", 99}} : Ways{};
    });
    for (const OpReport& op : plan_on(lab.context({.backend = choice})).report().ops) {
      for (const CandidateReport& run : op.runs) {
        EXPECT_EQ(run.backend, run.op.find(" r=3") == std::string::npos ? "native" : own) << run.op;
      }
    }
    lab.script = with_ways(kConv, {{other, {Way{}}}});
    error_of(ErrorCode::kUnsupported, [&] { plan_on(lab.context({.backend = choice})); });
    EXPECT_EQ(lab.count(Event::kOffer, other), 0);
  }
}

const Way kGreedy{.name = "greedy", .microseconds = 1, .workspace_bytes = 16 * kMebibyte};

TEST(OutOfMemory, SkipsTheCandidateButNotAtTheNextStart) {
  const ScratchFolder folder;
  const ContextOptions options{.cache_directory = folder / "cache"};
  Lab lab(with_ways(kConv, {{"graph", {kGreedy, {"modest", 9}}}}));
  lab.memory_limit = 8 * kMebibyte;
  const Plan plan = plan_on(lab.context(options));
  EXPECT_EQ(runner(plan, kConv), "graph/modest");
  EXPECT_EQ(rejection(plan, "graph/greedy").verdict, Verdict::kRefused);
  lab.memory_limit = 64 * kMebibyte;
  EXPECT_EQ(runner(plan_on(lab.context(options)), kConv), "graph/greedy");
}

TEST(OutOfMemory, IsAnErrorIfNothingFitsAndTheContextGoesOn) {
  for (const std::size_t limit : {8 * kMebibyte, std::size_t{1000}}) {
    Lab lab(with_ways(kConv, {{"graph", {kGreedy}}}));
    const Context context = lab.context();
    lab.memory_limit = limit;
    EXPECT_THAT(error_of(ErrorCode::kOutOfMemory, [&] { plan_on(context); }),
                testing::ContainsRegex("[0-9]+ (more )?bytes"));
    EXPECT_EQ(context.memory_use().bytes, 0U);
    lab.memory_limit = 64 * kMebibyte;
    EXPECT_EQ(runner(plan_on(context), kConv), "graph/greedy");
  }
}

TEST(OutOfMemory, ASkippedCandidateDoesNotFailAnotherSchedule) {
  Lab lab([](const std::string& backend, const Op& op) {
    if (op.moments() == core::Moments::kRaw) return Ways{};
    return with_ways(kConv, {{"graph", {kGreedy, {"modest", 9}}}})(backend, op);
  });
  lab.memory_limit = 8 * kMebibyte;
  EXPECT_EQ(runner(plan_on(lab.context(), {2, 6, 6, DType::kF16}), kConv), "graph/modest");
}

TEST(DeadDevice, NamesThePlanAndTheNextStartAvoidsIt) {
  for (const bool tune : {true, false}) {
    SCOPED_TRACE(testing::Message() << "tune=" << tune);
    const ScratchFolder folder;
    const ContextOptions options{.tune = tune, .cache_directory = folder / "cache"};
    Lab lab(with_ways(kConv, {{"graph", {{"lethal", 1, Flaw::kKillsTheDevice}, {"safe", 9}}}}));
    EXPECT_THAT(error_of(ErrorCode::kDevice, [&] { plan_on(lab.context(options)); }),
                AllOf(HasSubstr("graph"), HasSubstr("lethal"), HasSubstr("conv_forward")));
    lab.forget();
    EXPECT_EQ(runner(plan_on(lab.context(options)), kConv), "graph/safe");
    EXPECT_EQ(lab.count(Event::kRun, "lethal"), 0);
  }
}

TEST(DeadDevice, RulesOutTheWholeEngineAtEveryShape) {
  const ScratchFolder folder;
  const ContextOptions options{.cache_directory = folder / "cache"};
  const Ways ways{{"engine 1, knobs 0=1", 1, Flaw::kKillsTheDevice},
                  {"engine 1, knobs 0=2", 1, Flaw::kKillsTheDevice},
                  {"engine 12, knobs 0=1", 9}};
  Lab lab(with_ways(kConv, {{"graph", ways}}));
  error_of(ErrorCode::kDevice, [&] { plan_on(lab.context(options)); });
  EXPECT_EQ(runner(plan_on(lab.context(options)), kConv), "graph/engine 12, knobs 0=1");
  EXPECT_EQ(runner(plan_on(lab.context(options), {3, 9, 9}), kConv), "graph/engine 12, knobs 0=1");
}

// "small" is faster below 16 images and "large" from there on. "small" is wrong for 5 images.
Ways by_size(const std::string& backend, const Op& op) {
  const Way small{"small", op.shape.n < 16 ? 1.0 : 9.0, op.shape.n == 5 ? Flaw::kBorderRow : Flaw::kNone};
  return with_ways(kConv, {{"graph", {{"slow", 99}, small, {"large", 5}}}})(backend, op);
}

TEST(NewSize, TakesTheNearestTunedWinnerWithoutTiming) {
  for (const BackendChoice choice : {BackendChoice::kAuto, BackendChoice::kGraph}) {
    SCOPED_TRACE(to_string(choice));
    Lab lab(by_size);
    const Context context = lab.context({.backend = choice});
    EXPECT_EQ(runner(plan_on(context, {2, 6, 6}), kConv), "graph/small");
    EXPECT_EQ(runner(plan_on(context, {32, 6, 6}, {.retune = true}), kConv), "graph/large");
    lab.forget();
    EXPECT_EQ(runner(plan_on(context, {3, 6, 6}), kConv), "graph/small");
    EXPECT_EQ(runner(plan_on(context, {30, 6, 6}), kConv), "graph/large");
    EXPECT_EQ(runner(plan_on(context, {2, 7, 5}), kConv), "graph/small");
    EXPECT_EQ(lab.timings, 0);
  }
}

TEST(NewSize, StillDropsAPlanThatIsWrongThere) {
  Lab lab(by_size);
  const Context context = lab.context();
  plan_on(context);
  lab.forget();
  const Plan plan = plan_on(context, {5, 6, 6});
  EXPECT_THAT(runner(plan, kConv), testing::AnyOf("graph/large", "graph/slow"));
  EXPECT_EQ(rejection(plan, "graph/small").verdict, Verdict::kWrong);
  EXPECT_EQ(lab.timings, 0);
}

TEST(NewSize, RetuneTimesASizeThatHadBorrowedItsChoices) {
  Lab lab(by_size);
  const Context context = lab.context();
  plan_on(context);
  EXPECT_EQ(runner(plan_on(context, {32, 6, 6}), kConv), "graph/small");
  lab.forget();
  EXPECT_EQ(runner(plan_on(context, {32, 6, 6}, {.retune = true}), kConv), "graph/large");
  EXPECT_GT(lab.timings, 0);
}

TEST(Compiling, IsLeftOutUnderAutoWhereOurOwnKernelRunsTheConvolution) {
  const Way compiled{.name = "compiled", .microseconds = 1, .compiles = true};
  for (const Tier tier : {Tier::kFused, Tier::kLastResort}) {
    Lab lab(with_ways(kConv, {{"graph", {compiled}}, {"native", {{.tier = tier}}}}));
    EXPECT_EQ(runner(plan_on(lab.context()), kConv), tier == Tier::kFused ? "native/plan" : "graph/compiled");
    EXPECT_EQ(lab.count(Event::kBuild, "compiled"), tier == Tier::kFused ? 0 : 1);
    EXPECT_EQ(runner(plan_on(lab.context({.backend = BackendChoice::kGraph})), kConv), "graph/compiled");
  }
}

TEST(Compiling, GetsItsTurnWhereOurOwnKernelIsWrong) {
  for (const bool tune : {false, true}) {
    Lab lab(with_ways(
        kConv, {{"graph", {{.name = "compiled", .compiles = true}}},
                {"native", {{.flaw = Flaw::kBorderRow}, {.name = "direct", .tier = Tier::kLastResort}}}}));
    const Plan plan = plan_on(lab.context({.tune = tune}));
    EXPECT_EQ(runner(plan, kConv), "graph/compiled");
    EXPECT_EQ(rejection(plan, "native/plan").verdict, Verdict::kWrong);
  }
}

TEST(Compiling, IsLeftOutUnderAutoForATinyFusedConvolution) {
  Lab lab([](const std::string& backend, const Op& op) {
    const bool fused = backend == "graph" && op.kind == kConv && op != op.bare();
    return fused ? Ways{{.name = "compiled", .microseconds = 1, .compiles = true}} : basic_ops(backend, op);
  });
  EXPECT_EQ(runner(plan_on(lab.context()), kConv), "native/plan");
  EXPECT_EQ(lab.count(Event::kBuild, "compiled"), 0);
  EXPECT_EQ(runner(plan_on(lab.context({.backend = BackendChoice::kGraph})), kConv), "graph/compiled");
}

TEST(NewSize, CompilesOnlyIfThereIsNoOtherWay) {
  const Way compiled{.name = "compiled", .microseconds = 1, .compiles = true};
  for (const BackendChoice choice : {BackendChoice::kAuto, BackendChoice::kGraph}) {
    for (const bool other_way : {true, false}) {
      SCOPED_TRACE(testing::Message() << to_string(choice) << ", other_way=" << other_way);
      Lab lab(with_ways(kConv, {{"graph", other_way ? Ways{compiled, {"ready", 9}} : Ways{compiled}}}));
      const Context context = lab.context({.backend = choice});
      EXPECT_EQ(runner(plan_on(context), kConv), "graph/compiled");
      lab.forget();
      EXPECT_EQ(runner(plan_on(context, {3, 7, 7}), kConv), other_way ? "graph/ready" : "graph/compiled");
      EXPECT_EQ(lab.count(Event::kBuild, "compiled"), other_way ? 0 : 1);
    }
  }
}

}  // namespace
}  // namespace twinfuse::test
