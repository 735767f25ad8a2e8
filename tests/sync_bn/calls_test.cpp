// When the all-reduce hook is called: alike in every schedule, and never unless the other ranks call it too.
#include <gmock/gmock.h>

#include <array>

#include "base/text.hpp"
#include "io/scratch_folder.hpp"
#include "layers/two_streams.hpp"
#include "sync_bn/ranks.hpp"

namespace twinfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

constexpr const char* kNetwork =
    "convbn n=7 c=3 h=12 w=12 k=8 r=3 pad=1 act=relu dtype=f64; maxpool r=2 stride=2; bottleneck width=2; "
    "bottleneck width=2; basic k=8 stride=2; basic; avgpool; linear k=4";

std::string report_of(const Rig& rig) { return core::text(rig.plan().report()); }

class Schedules : public ::testing::Test {
 protected:
  // Seven images: fused across members with a side stream, fused within them, decomposed, plain, and empty.
  std::vector<Ranks::Member> members() const {
    return {{overlapped_, 2}, {legacy_, 1}, {decomposed_, 3}, {cpu_, 1}, {idle_, 0}};
  }
  PlanOptions counting() {
    return {.all_reduce = [this](double*, std::size_t, Stream) { ++sums_; }};
  }

  Lab lab_{everything}, basic_lab_{basic_ops};
  StreamLog streams_, idle_streams_;
  const Context overlapped_ = two_stream_context(lab_, streams_, {.tune = false});
  const Context idle_ = two_stream_context(lab_, idle_streams_, {.tune = false});
  const Context legacy_ = lab_.context({.backend = BackendChoice::kLegacy, .tune = false});
  const Context decomposed_ = basic_lab_.context();
  const Context cpu_ = shared_context(BackendChoice::kReference);
  int sums_ = 0;
};

TEST_F(Schedules, KeepTheFusionsThatLeaveRoomForAnExchange) {
  Ranks ranks(members(), kNetwork);
  EXPECT_THAT(report_of(ranks.rig(0)),
              AllOf(HasSubstr("prologue+conv_forward+stats"), HasSubstr("prologue+max_pool"),
                    HasSubstr("data_grad+add+bn_sums"), Not(HasSubstr("Gram"))));
  ranks.step();
  ranks.expect_as_joined(1e-10, 1e-9);
  EXPECT_GT(streams_.forks, 0);
  EXPECT_THAT(streams_.races, IsEmpty());
}

TEST_F(Schedules, AgreeOnAnyPairOfMembers) {
  static constexpr std::array kMembers{"convbn k=8 r=3 pad=1 act=relu bias=1",
                                       "convbn k=8 r=1 act=relu bias=1 mode=frozen",
                                       "batchnorm act=relu",
                                       "basic",
                                       "basic k=8 stride=2 mode=train,frozen,train",
                                       "basic k=8 stride=2 mode=frozen,train,frozen",
                                       "bottleneck width=2 stride=2",
                                       "convbias k=8 r=1 act=relu",
                                       "maxpool r=3 stride=2 pad=1"};
  for (const char* first : kMembers) {
    for (const char* second : kMembers) {
      const std::string spec = core::text(first, " n=7 c=8 h=9 w=8 dtype=f64; ", second, "; basic");
      SCOPED_TRACE(spec);
      Ranks ranks(members(), spec, {.single_backward = true});
      ranks.step();
      ranks.expect_as_joined(1e-10, 1e-9);
    }
  }
  EXPECT_THAT(streams_.races, IsEmpty());
}

TEST_F(Schedules, AgreeOnRawAndCentredSums) {
  Lab raw([](const std::string& /*backend*/, const core::Op& op) {
    return op.moments() == core::Moments::kCentred ? Ways{} : Ways{Way{}};
  });
  std::vector<Ranks::Member> all = members();
  all[1].context = raw.context({.backend = BackendChoice::kLegacy, .tune = false});
  Ranks ranks(all, "basic n=7 c=8 h=8 w=8 dtype=f16");
  ASSERT_THAT(report_of(ranks.rig(1)), HasSubstr("scale=f16 moments=raw"));
  ASSERT_THAT(report_of(ranks.rig(3)), Not(HasSubstr("moments=raw")));
  ranks.step();
  ranks.expect_as_joined(1e-2, 1e-1);
}

TEST_F(Schedules, AgreeWhicheverGradientIsAskedFor) {
  Ranks ranks(members(), kNetwork);
  const std::vector<ParameterInfo>& parameters = ranks.rig(0).plan().parameters();
  for (std::size_t only = 0; only < parameters.size(); ++only) {
    if (!parameters[only].trainable()) continue;
    ranks.step(false, [only](BackwardArgs& args) {
      thread_local std::vector<TensorView> gradients;
      gradients.assign(args.gradients.size(), {});
      gradients[only] = args.gradients[only];
      args.gradients = gradients;
      args.dx = {};
    });
    EXPECT_EQ(ranks.calls(0).back(), core::text("gradient ", only));
  }
}

TEST_F(Schedules, ExchangeOnlyThisCallsShareWhenAccumulating) {
  Ranks ranks(members(), kNetwork);
  ranks.step();
  const Values dx = ranks.rig(0).get("dx");
  Values twice = ranks.rig(0).get("grad.0.bn.weight");
  for (double& value : twice) value *= 2;
  ranks.step(false, [](BackwardArgs& args) { args.accumulate = true; });
  EXPECT_EQ(ranks.rig(0).get("dx"), dx);
  EXPECT_EQ(ranks.rig(0).get("grad.0.bn.weight"), twice);
  EXPECT_THAT(streams_.races, IsEmpty());
}

TEST_F(Schedules, AnnounceGradientsAfterEachExchange) {
  Ranks ranks(members(), "basic n=7 c=8 h=4 w=4 dtype=f64");
  ranks.step();
  EXPECT_THAT(ranks.calls(0), ElementsAre("sum 17", "sum 17", "sum 17", "gradient 7", "gradient 6", "sum 17",
                                          "gradient 5", "gradient 2", "gradient 1", "gradient 0"));
}

TEST_F(Schedules, AreCachedApartFromUnsynchronizedOnes) {
  const ScratchFolder folder;
  Lab lab([](const std::string& /*backend*/, const core::Op& op) {
    const bool slow =
        op.shape.c == 8 && (op.kind == core::OpKind::kTailGrad || op.kind == core::OpKind::kBnApply);
    return Ways{{.microseconds = slow ? 1000.0 : 10.0}};
  });
  const ContextOptions options{.cache_directory = folder / "files"};
  const std::string rest = " c=8 h=6 w=6 width=2 dtype=f64; bottleneck width=2";
  const Context first = lab.context(options);
  ASSERT_THAT(report_of(Rig(first, "bottleneck n=2" + rest)), HasSubstr("Gram"));
  // At other sizes, at the same size, and from the disk.
  Ranks ranks({{first, 3}, {first, 1}, {first, 2}, {lab.context(options), 2}}, "bottleneck n=8" + rest);
  ranks.step();
  ranks.expect_as_joined(1e-10, 1e-9);
  EXPECT_THAT(report_of(Rig(lab.context(options), "bottleneck n=2" + rest)), HasSubstr("Gram"));
}

using Hook = Schedules;

TEST_F(Hook, IsNotCalledByPlanningOrAProfile) {
  const Rig rig(lab_.context(), "basic n=2 c=8 h=4 w=4", counting());
  EXPECT_GT(lab_.timings, 0);
  EXPECT_THAT(core::text(profile(rig.plan(), rig.forward_args(), rig.backward_args())),
              HasSubstr("sync_finalize"));
  EXPECT_EQ(sums_, 0);
  rig.forward();
  EXPECT_EQ(sums_, 2);
}

TEST_F(Hook, IsNotCalledByFrozenOrEvalNorms) {
  const Rig frozen(cpu_, "basic n=2 c=8 h=4 w=4 mode=frozen", counting());
  frozen.forward();
  frozen.backward();
  Rig(cpu_, "basic n=2 c=8 h=4 w=4 mode=eval", counting()).forward();
  EXPECT_EQ(sums_, 0);
}

TEST_F(Hook, IsCalledAsUsualByACheckThatSavesAMismatch) {
  const ScratchFolder folder;
  const Context context = lab_.context({.on_mismatch = OnMismatch::kLog,
                                        .replay_directory = folder / "files",
                                        .fault = {PlantedFault::Kind::kBorderRow, "conv2"}});
  Rig(context, "basic n=2 c=8 h=4 w=4", counting()).forward(true);
  EXPECT_EQ(sums_, 2);
  ASSERT_EQ(context.check_summary().mismatches, 1);
  EXPECT_NE(context.check_summary().first_mismatches.at(0).replay_file, "");
}

TEST_F(Hook, LeavesTheRangeWarningInPlace) {
  Rig rig(legacy_, "basic n=2 c=8 h=4 w=4 r=1 dtype=f16", counting());
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return x[i] + 50; });
  rig.forward(true);
  EXPECT_GT(legacy_.check_summary().range_warnings, 0);
}

TEST_F(Hook, MayThrowAndLeavesThePlanUsable) {
  int failing = 0;
  const Rig rig(overlapped_, "basic n=2 c=8 h=4 w=4 dtype=f64",
                {.all_reduce = [&](double*, std::size_t, Stream) {
                  if (++sums_ == failing) throw std::range_error("A rank is gone.");
                }});
  ForwardArgs forward = rig.forward_args();
  forward.update_running_statistics = false;
  const auto step = [&] {
    sums_ = 0;
    rig.plan().forward(forward);
    rig.backward();
    return rig.results();
  };
  const auto right = step();
  for (const int call : {1, 2, 3, 4}) {
    failing = call;
    EXPECT_THROW(step(), std::range_error);
    EXPECT_EQ(streams_.open, 0);
    failing = 0;
    EXPECT_EQ(step(), right);
  }
}

}  // namespace
}  // namespace twinfuse::test
