// The real legacy backend on the CPU, against the stand-in for cuDNN.
#include <gmock/gmock.h>

#include <set>
#include <sstream>

#include "api/impl.hpp"
#include "compat/lab.hpp"
#include "graph/backend.hpp"
#include "legacy/backend.hpp"
#include "stand_in/stand_in.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using core::OpKind;
using testing::Contains;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::Not;
using Calls = std::vector<std::string>;

constexpr const char* kBottleneck = "bottleneck n=2 c=8 h=6 w=6 width=4 k=8";

// The helper has what native has: no convolutions, and no norm in one op.
Ways helper(const std::string& /*backend*/, const core::Op& op) {
  return op.is_convolution() || op.kind == OpKind::kNorm ? Ways{} : Ways{Way{}};
}

class Legacy : public testing::Test {
 protected:
  Context open(bool statistics) {
    library_.function<decltype(twinfuse_stand_in_accept_statistics)>("twinfuse_stand_in_accept_statistics")(
        statistics ? 1 : 0);
    take_calls();
    compat::Platform platform = lab_.platform(BackendChoice::kLegacy);
    const auto cudnn = std::make_shared<const gpu::Cudnn>(library_, platform.device);
    platform.backends = {platform.backends.front(), legacy::make_backend(cudnn)};
    return Context(
        std::make_shared<Context::Impl>(platform, ContextOptions{.tune = false, .cache_directory = ""}));
  }

  std::shared_ptr<const gpu::Cudnn> cudnn_of_version(int version) {
    auto* set = library_.function<decltype(twinfuse_stand_in_set_version)>("twinfuse_stand_in_set_version");
    set(version);
    auto cudnn = std::make_shared<const gpu::Cudnn>(library_, lab_.platform(BackendChoice::kLegacy).device);
    set(CUDNN_VERSION);
    return cudnn;
  }

  Calls take_calls() const {
    std::istringstream lines(
        library_.function<decltype(twinfuse_stand_in_take_calls)>("twinfuse_stand_in_take_calls")());
    Calls calls;
    for (std::string line; std::getline(lines, line);) calls.push_back(line);
    return calls;
  }

  // Without what admission ran.
  Calls calls_of_a_step(const Rig& rig) const {
    take_calls();
    rig.forward();
    rig.backward();
    return take_calls();
  }

  // Op by op, which throws on a mismatch, and as a whole.
  static void expect_right(const Context& context, const std::string& spec) {
    SCOPED_TRACE(spec);
    Rig rig(context, spec + " dtype=f16");
    Rig exact(reference_context(), spec + " dtype=f64");
    exact.copy_inputs(rig);
    rig.forward(true);
    exact.forward();
    // One output that rounds to the other side of the ReLU would move these small gradients by percents.
    const Values y = rig.get("y"), exact_y = exact.get("y"), dy = rig.get("dy");
    for (Rig* each : {&rig, &exact}) {
      each->set("dy", [&](std::size_t i) { return (y[i] > 0) == (exact_y[i] > 0) ? dy[i] : 0; });
    }
    rig.backward(true);
    exact.backward();
    for (const auto& [name, right] : exact.results())
      EXPECT_LT(relative_error(rig.get(name), right), 1e-2) << name;
    EXPECT_EQ(context.check_summary().skipped, 0);
  }

 private:
  gpu::SharedLibrary library_ = gpu::SharedLibrary::open(TWINFUSE_STAND_IN_CUDNN);
  Lab lab_{helper};
};

TEST_F(Legacy, Op0TakesTheStatisticsWhereCudnnAcceptsThat) {
  const Rig rig(open(true), std::string(kBottleneck) + " dtype=f16");
  const Calls calls = calls_of_a_step(rig);
  EXPECT_EQ(std::ranges::count(calls, "execute op0 stats=1 prologue=0"), 1);
  EXPECT_EQ(std::ranges::count(calls, "execute op0 stats=1 prologue=1"), 2);
  EXPECT_THAT(calls, Not(Contains(HasSubstr("stats=0"))));
  EXPECT_EQ(runner(rig.plan(), OpKind::kStats), "nothing");
}

TEST_F(Legacy, AnOldCudnnIsNotAskedForWhatMayHangIt) {
  const auto older = legacy::make_backend(cudnn_of_version(91801)),
             newer = legacy::make_backend(cudnn_of_version(91900)),
             older_graph = graph::make_backend(cudnn_of_version(91400));
  const std::set<std::pair<int, int>> withheld{{4, 2}, {4, 4}, {4, 6}, {5, 5},
                                               {6, 2}, {6, 3}, {6, 4}, {6, 6}};
  for (const OpKind kind : {OpKind::kConvForward, OpKind::kDataGrad, OpKind::kWeightGrad}) {
    for (int i = 0; i < 72; ++i) {
      const int stride = i % 6 + 1, dilation = i / 6 % 6 + 1;
      core::Op op{kind, {.n = 2, .h = 28, .w = 28, .c = 8, .k = 8, .r = 3, .s = 3}, DType::kF16};
      (i < 36 ? op.shape.stride_h : op.shape.stride_w) = stride;
      (i < 36 ? op.shape.dilation_h : op.shape.dilation_w) = dilation;
      SCOPED_TRACE(core::describe(op));
      const bool hangs = kind == OpKind::kDataGrad && withheld.contains({stride, dilation});
      const core::Offer offer = older->offer(op, false);
      EXPECT_EQ(offer.candidates.empty(), hangs);
      EXPECT_EQ(offer.refusal == gpu::kMayHang, hangs);
      EXPECT_FALSE(newer->offer(op, false).candidates.empty());
      // The stand-in has no graph API, so only a refusal can be asked of that backend.
      EXPECT_TRUE(!hangs || older_graph->offer(op, false).refusal == gpu::kMayHang);
    }
  }
}

TEST_F(Legacy, Op0IsAskedForStatisticsFirstAndThenRunsWithout) {
  const Rig rig(open(false), std::string(kBottleneck) + " dtype=f16");
  const Calls planning = take_calls();
  const auto position = [&](const char* call) {
    return std::ranges::find(planning, call) - planning.begin();
  };
  EXPECT_THAT(planning,
              IsSupersetOf({"make op0 stats=1 prologue=0 refused", "make op0 stats=0 prologue=1 ok"}));
  EXPECT_LT(position("make op0 stats=1 prologue=1 refused"), position("make op0 stats=0 prologue=1 ok"));

  const Calls calls = calls_of_a_step(rig);
  EXPECT_EQ(std::ranges::count(calls, "execute op0 stats=0 prologue=0"), 1);
  EXPECT_EQ(std::ranges::count(calls, "execute op0 stats=0 prologue=1"), 2);
  EXPECT_EQ(runner(rig.plan(), OpKind::kStats), "native/plan");
  EXPECT_THAT(rejection(rig.plan(), "legacy/cudnnFusedOpsExecute(SCALE_BIAS_ACTIVATION_CONV_BNSTATS)").reason,
              HasSubstr("CUDNN_STATUS_NOT_SUPPORTED"));
}

TEST_F(Legacy, TrainingExecutesOps1And2And5And6) {
  for (const bool statistics : {true, false}) {
    const Calls calls = calls_of_a_step(Rig(open(statistics), std::string(kBottleneck) + " dtype=f16"));
    EXPECT_EQ(std::ranges::count(calls, "execute op1 prologue=0"), 1);
    EXPECT_EQ(std::ranges::count(calls, "execute op1 prologue=1"), 2);
    EXPECT_EQ(std::ranges::count(calls, "execute op2"), 3);
    EXPECT_EQ(std::ranges::count(calls, "execute op5"), 1);
    EXPECT_EQ(std::ranges::count(calls, "execute op6"), 3);
  }
}

TEST_F(Legacy, EvalExecutesOp3) {
  const Rig rig(open(false), "batchnorm n=2 c=4 h=3 w=3 act=relu mode=eval");
  take_calls();
  rig.forward(true);
  EXPECT_EQ(take_calls(), (Calls{"execute op3", "execute op5"}));
}

TEST_F(Legacy, MatchesF64BothWays) {
  for (const bool statistics : {true, false}) {
    expect_right(open(statistics), kBottleneck);
    expect_right(open(statistics), "basic n=2 c=4 h=7 w=5 k=8 stride=2");
  }
}

TEST_F(Legacy, DropsTheWrongPrologueOn35Channels) {
  const std::string spec = "bottleneck n=2 c=8 h=4 w=3 width=35 k=8";
  for (const bool statistics : {true, false}) {
    const Context context = open(statistics);
    // In training the prologue's weight gradient is refused, which alone rules the prologue out.
    const Rig rig(context, spec + " mode=eval");
    EXPECT_THAT(take_calls(), Contains("execute op0 stats=0 prologue=1"));  // Tried, and cuDNN said success.
    rig.forward();
    EXPECT_THAT(take_calls(), Not(Contains(HasSubstr("prologue=1"))));
    EXPECT_THAT(to_json(rig.plan().report()), HasSubstr(R"("verdict":"wrong")"));
    expect_right(context, spec);
  }
}

TEST_F(Legacy, NeverTriesAPrologueThatCanFault) {
  const Rig unaligned(open(false), "bottleneck n=1 c=8 h=3 w=3 width=62 k=8");
  EXPECT_THAT(take_calls(), Not(Contains(HasSubstr("prologue=1"))));
  const Rig odd(open(false), "bottleneck n=2 c=8 h=4 w=4 width=63 k=8");
  EXPECT_THAT(take_calls(), Not(Contains(::testing::ContainsRegex("op1 .*prologue=1"))));
}

TEST_F(Legacy, SurvivesAPlanThatFailsOnlyWhenItRuns) {
  const std::string spec = "convbn n=2 c=4 h=5 w=5 k=3 r=3 act=relu";
  const Context context = open(false);
  EXPECT_THAT(calls_of_a_step(Rig(context, spec + " dtype=f16")), Not(Contains("execute op6")));
  expect_right(context, spec);
}

TEST_F(Legacy, PassesNoGradientAtExactlyZero) {
  Rig rig(open(false), "basic n=2 c=4 h=4 w=4 dtype=f16");
  rig.fill("bn2.weight", 0);
  rig.fill("bn2.bias", 0);
  rig.set("x", [](std::size_t i) { return i % 3 == 0 ? 0 : 1; });
  rig.fill("dy", 1);
  EXPECT_THAT(calls_of_a_step(rig), IsSupersetOf({"execute op5", "execute op6"}));
  EXPECT_EQ(rig.get("dx"), rig.get("x"));
}

}  // namespace
}  // namespace twinfuse::test
