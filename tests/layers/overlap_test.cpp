// Weight gradients on a side stream: no races, the same bits, and everything joined.
#include "runtime/overlap.hpp"

#include <gmock/gmock.h>

#include "layers/two_streams.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr const char* kNetwork =
    "convbn n=2 c=3 h=12 w=12 k=8 r=3 pad=1 act=relu dtype=f16; maxpool r=2 stride=2; bottleneck width=4; "
    "bottleneck width=4; basic k=8 stride=2; basic; avgpool; linear k=4";

// Fusing always pays, and every op has a workspace. Each weight gradient stays an op of its own.
Ways fused_with_workspace(const std::string& backend, const core::Op& op) {
  return backend == "native" && op.companion.kind != core::OpKind::kWeightGrad
             ? Ways{{.workspace_bytes = 700}}
             : Ways{};
}

Ways unfused(const std::string& backend, const core::Op& op) { return basic_ops(backend, op); }

class Overlap : public ::testing::Test {
 protected:
  using Change = std::function<void(Rig&, BackwardArgs&)>;

  struct Outcome {
    std::map<std::string, Values> results;
    std::vector<std::pair<std::size_t, Values>> announced;  // Each gradient as on_gradient found it.
    bool operator==(const Outcome&) const = default;
  };

  static Outcome step(Rig rig, const Change& change) {
    Outcome outcome;
    BackwardArgs args = rig.backward_args();
    args.on_gradient = [&](std::size_t i) {
      outcome.announced.emplace_back(i, rig.get("grad." + rig.plan().parameters()[i].name));
    };
    if (change) change(rig, args);
    rig.forward();
    rig.plan().backward(args);
    outcome.results = rig.results();
    return outcome;
  }

  // Returns the number of forks.
  int expect_as_on_one_stream(const Context& on, const std::string& spec, PlanOptions options = {},
                              const Change& change = {}) {
    SCOPED_TRACE(spec);
    const int before = log.forks;
    const Outcome overlapped = step(Rig(on, spec, options), change);
    const int after = log.forks;
    options.overlap_weight_gradients = false;
    EXPECT_TRUE(overlapped == step(Rig(on, spec, options), change));
    EXPECT_EQ(log.forks, after);
    EXPECT_THAT(log.races, IsEmpty());
    EXPECT_EQ(log.open, 0);
    EXPECT_LE(log.most_open, static_cast<int>(core::SideStream::kMostOpen));
    return after - before;
  }

  Lab lab{fused_with_workspace};
  StreamLog log;
  Context context = two_stream_context(lab, log);
};

TEST_F(Overlap, JoinsBeforeAConflictAndWithinAWindow) {
  // In `kinds`, w is a weight gradient. Each instruction i reads tensor i and writes tensor 100 + i.
  using Tensors = std::vector<std::vector<core::TensorId>>;
  const auto joins = [](const std::string& kinds, const std::function<void(Tensors&, Tensors&)>& change) {
    std::vector<compat::Instruction> instructions;
    Tensors reads, writes;
    for (const char kind : kinds) {
      reads.push_back({static_cast<int>(instructions.size())});
      writes.push_back({100 + reads.back()[0]});
      const core::Op op{kind == 'w' ? core::OpKind::kWeightGrad : core::OpKind::kDataGrad};
      instructions.push_back({std::make_shared<compat::Kernel>(compat::Kernel{op})});
    }
    change(reads, writes);
    return layers::plan_joins(instructions, reads, writes);
  };
  EXPECT_THAT(joins("w.w.w.", [](Tensors&, Tensors&) {}), ElementsAre(4, 2, 6, 4, 6, 6));
  EXPECT_EQ(joins("w...", [](Tensors&, Tensors& writes) { writes[2] = {0}; })[0], 2U);
  EXPECT_EQ(joins("w...", [](Tensors& reads, Tensors&) { reads[3] = {100}; })[0], 3U);
  EXPECT_EQ(joins("w...", [](Tensors&, Tensors& writes) { writes[1] = {100}; })[0], 1U);
  // Joining the second joins the first.
  EXPECT_EQ(joins("ww...", [](Tensors&, Tensors& writes) { writes[3] = {1}; })[0], 3U);
}

TEST_F(Overlap, ChangesNoResultInAnySchedule) {
  for (const Script& script : {Script(fused_with_workspace), Script(unfused)}) {
    lab.script = script;
    for (const bool tune : {false, true}) {
      const Context fresh = two_stream_context(lab, log, {.tune = tune});
      for (const bool single : {false, true}) {
        EXPECT_GE(expect_as_on_one_stream(fresh, kNetwork, {.single_backward = single}), 12);
        for (const char* spec :
             {"basic n=2 c=4 h=5 w=5 mode=frozen", "bottleneck n=2 c=8 h=4 w=4 width=4 stride=2",
              "convbias n=2 c=4 h=4 w=4 k=4 r=1 act=relu residual=1",
              "convbn n=2 c=4 h=4 w=4 k=4 r=1 bias=1 act=relu residual=1"}) {
          EXPECT_GT(expect_as_on_one_stream(fresh, spec, {.single_backward = single}), 0);
        }
      }
    }
  }
  EXPECT_EQ(log.most_open, 2);
}

TEST_F(Overlap, ChangesNoResultBesideWeightGradientsInGroups) {
  const int apart = expect_as_on_one_stream(context, kNetwork);
  lab.script = everything;
  EXPECT_THAT(expect_as_on_one_stream(two_stream_context(lab, log), kNetwork),
              ::testing::AllOf(::testing::Gt(0), ::testing::Lt(apart)));
}

TEST_F(Overlap, ChangesNoResultWithAnyGradientsLeftOut) {
  for (std::size_t period = 2; period < 6; ++period) {
    expect_as_on_one_stream(context, kNetwork, {.single_backward = true}, [&](Rig& rig, BackwardArgs& args) {
      for (std::size_t i = period % 2; i < rig.gradients.size(); i += period) rig.gradients[i] = {};
      if (period < 4) args.dx = {};
    });
  }
  EXPECT_GT(log.forks, 0);
}

TEST_F(Overlap, AccumulatesAndTakesOtherLayouts) {
  const auto change = [](Rig& rig, BackwardArgs& args) {
    rig.fill("grad.conv1.weight", 3);
    args.accumulate = true;
    args.dx.strides = args.dy.strides = {100, 5, 1, 25};
  };
  EXPECT_EQ(expect_as_on_one_stream(context, "basic n=2 c=4 h=5 w=5", {}, change), 2);
}

TEST_F(Overlap, DoesNotForkWithNothingToOverlap) {
  const char* spec = "convbn n=2 c=4 h=4 w=4 k=4 r=1";
  EXPECT_EQ(expect_as_on_one_stream(context, spec), 1);
  EXPECT_EQ(expect_as_on_one_stream(context, spec, {.input_gradient = false}), 0);
  EXPECT_EQ(expect_as_on_one_stream(context, spec, {}, [](Rig&, BackwardArgs& args) { args.dx = {}; }), 0);
}

TEST_F(Overlap, StaysOnOneStreamWhenCheckedOrNoneIsFree) {
  const char* spec = "basic n=2 c=4 h=5 w=5";
  EXPECT_EQ(expect_as_on_one_stream(context, spec, {}, [](Rig&, BackwardArgs& args) { args.check = true; }),
            0);
  log.busy = true;
  EXPECT_EQ(expect_as_on_one_stream(context, spec), 0);
}

TEST_F(Overlap, JoinsWhenAnExceptionLeavesTheCall) {
  const Rig rig(context, kNetwork);
  rig.forward();
  log.failing_fork = 4;
  EXPECT_EQ(error_of(ErrorCode::kDevice, [&] { rig.backward(); }), "The launch failed.");
  EXPECT_EQ(log.open, 0);

  BackwardArgs args = rig.backward_args();
  args.on_gradient = [&](std::size_t /*position*/) {
    if (log.open > 0) throw std::runtime_error("From the hook.");
  };
  EXPECT_THROW(rig.plan().backward(args), std::runtime_error);
  EXPECT_EQ(log.open, 0);
}

}  // namespace
}  // namespace twinfuse::test
