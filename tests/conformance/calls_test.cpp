// The options of forward and backward, on every backend.
#include <thread>

#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

using ::testing::Each;

class Calls : public OnBackend {
 protected:
  static constexpr const char* kBlock = "basic n=4 c=32 h=10 w=10 dtype=f16";

  // Two runs may differ in their last bits, and with that in a few decisions of a ReLU, unless they are
  // deterministic.
  static Context repeatable() { return Context({.backend = GetParam(), .deterministic = true}); }

  static std::map<std::string, Values> step(const Rig& rig, bool check = false) {
    rig.forward(check);
    rig.backward(check);
    return rig.results();
  }
};

TEST_P(Calls, AccumulateAddsToParameterGradientsOnly) {
  const Rig rig(repeatable(), kBlock);
  const auto once = step(rig);
  BackwardArgs args = rig.backward_args();
  args.accumulate = true;
  rig.plan().backward(args);
  rig.plan().backward(args);
  for (const auto& [name, values] : once) {
    Values wanted = values;
    for (double& value : wanted) value *= name.starts_with("grad.") ? 3 : 1;
    EXPECT_LT(relative_error(rig.get(name), wanted), 1e-6) << name;
  }
}

TEST_P(Calls, AForwardCanLeaveTheRunningStatisticsAlone) {
  const Rig rig(repeatable(), kBlock);
  const Values before = rig.get("bn1.running_var");
  rig.forward();
  const auto moved = rig.results();
  EXPECT_NE(moved.at("bn1.running_var"), before);
  ForwardArgs args = rig.forward_args();
  args.update_running_statistics = false;
  rig.plan().forward(args);
  EXPECT_TRUE(rig.results() == moved);
}

TEST_P(Calls, ACheckedStepChangesNothing) {
  const Context shared = repeatable();
  EXPECT_TRUE(step(Rig(shared, kBlock), true) == step(Rig(shared, kBlock)));
  EXPECT_GT(shared.check_summary().comparisons, 0);
}

TEST_P(Calls, LeavingOutGradientsChangesNoOther) {
  const Context shared = repeatable();
  const auto all = step(Rig(shared, kBlock));
  Rig rig(shared, kBlock);
  rig.gradients[0] = rig.gradients[1] = {};
  BackwardArgs args = rig.backward_args();
  args.dx = {};
  std::vector<std::string> ready;
  args.on_gradient = [&](std::size_t i) { ready.push_back(rig.plan().parameters()[i].name); };
  rig.forward();
  rig.plan().backward(args);
  EXPECT_THAT(ready, ::testing::ElementsAre("bn2.weight", "bn2.bias", "conv2.weight", "bn1.bias"));
  for (const std::string& name : ready) EXPECT_EQ(rig.get("grad." + name), all.at("grad." + name)) << name;
  for (const char* name : {"dx", "grad.conv1.weight", "grad.bn1.weight"})
    EXPECT_THAT(rig.get(name), Each(0.0)) << name;
}

TEST_P(Calls, ASingleBackwardNeedsLessAndGivesTheSame) {
  const Context shared = repeatable();
  const std::string network = std::string(kBlock) + "; basic; basic";
  const Rig plain(shared, network), frugal(shared, network, {.single_backward = true});
  EXPECT_TRUE(step(frugal) == step(plain));
  EXPECT_LE(frugal.plan().workspace_bytes(), plain.plan().workspace_bytes());
}

TEST_P(Calls, TheLastBackwardNeedsLessWorkspace) {
  const Context shared = repeatable();
  // On small tensors, one op's scratch can be all of the workspace.
  const std::string network = "basic n=16 c=16 h=32 w=32 dtype=f16; basic; basic";
  const Rig plain(shared, network), frugal(shared, network);
  const std::size_t saving = frugal.plan().single_backward_saving();
  ASSERT_GT(saving, 0);
  EXPECT_EQ(Rig(shared, network, {.single_backward = true}).plan().single_backward_saving(), 0);
  const Buffer workspace = shared.allocate(frugal.plan().workspace_bytes() - saving);
  ForwardArgs forward = frugal.forward_args();
  BackwardArgs backward = frugal.backward_args();
  forward.workspace = backward.workspace = {workspace.data(), workspace.bytes()};
  frugal.plan().forward(forward);
  frugal.backward();
  EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, [&] { frugal.plan().backward(backward); }),
              ::testing::HasSubstr("workspace"));
  backward.single_backward = true;
  frugal.plan().backward(backward);
  EXPECT_TRUE(frugal.results() == step(plain));
}

TEST_P(Calls, OtherLayoutsGiveTheSameValues) {
  const Context shared = repeatable();
  Rig dense(shared, kBlock), odd(shared, kBlock);
  dense.fill("dy", 0.5);
  const auto wanted = step(dense);

  // x as NCHW, dy as one value with strides of zero, and y two bytes off alignment.
  const Values x = dense.get("x");
  odd.set("x", [&](std::size_t i) { return x[i / 3200 * 3200 + i % 100 * 32 + i / 100 % 32]; });
  odd.set("dy", [](std::size_t i) { return i == 0 ? 0.5 : 9; });
  const Buffer room = shared.allocate(2 * x.size() + 2);
  ForwardArgs forward = odd.forward_args();
  BackwardArgs backward = odd.backward_args();
  forward.x.strides = backward.x.strides = {3200, 10, 1, 100};
  backward.dy.strides = {0, 0, 0, 0};
  void* y = std::exchange(forward.y.data, static_cast<char*>(room.data()) + 2);
  odd.plan().forward(forward);
  odd.plan().backward(backward);
  shared.copy(y, forward.y.data, 2 * x.size());
  EXPECT_TRUE(odd.results() == wanted);
}

TEST_P(Calls, TheResidualMayBeTheInput) {
  const Context shared = repeatable();
  const char* spec = "convbn n=4 c=32 h=10 w=10 k=32 r=3 pad=1 act=relu residual=1 dtype=f16";
  Rig apart(shared, spec), same(shared, spec);
  apart.set("z", apart.get("x"));
  apart.forward();
  ForwardArgs args = same.forward_args();
  args.z = args.x;
  same.plan().forward(args);
  EXPECT_EQ(same.get("y"), apart.get("y"));
}

TEST_P(Calls, AnEmptyBatchGivesZeroGradients) {
  Rig rig(context(), "basic n=0 c=32 h=10 w=10 dtype=f16");
  const Values before = rig.get("bn1.running_mean");
  rig.fill("grad.conv1.weight", 7);
  const auto results = step(rig);
  EXPECT_THAT(results.at("grad.conv1.weight"), Each(0.0));
  EXPECT_EQ(results.at("bn1.running_mean"), before);
}

TEST_P(Calls, FrozenGradientsCanBeLeftUnplanned) {
  const std::string spec = "basic n=4 c=16 h=19 w=19 k=32 stride=2 mode=frozen tf32=0";
  const auto all = step(Rig(context(), spec));
  Rig rig(Context({.backend = GetParam()}), spec, {.frozen_bn_gradients = false});
  rig.forward(true);
  EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, [&] { rig.backward(); }),
              ::testing::HasSubstr("frozen_bn_gradients"));
  for (std::size_t i = 0; i < rig.gradients.size(); ++i) {
    if (rig.plan().parameters()[i].kind != ParameterKind::kConvWeight) rig.gradients[i] = {};
  }
  rig.backward(true);
  for (const char* name : {"y", "dx", "grad.conv1.weight", "grad.conv2.weight", "grad.downsample.0.weight"}) {
    EXPECT_LT(relative_error(rig.get(name), all.at(name)), 1e-5) << name;
  }
}

TEST_P(Calls, ANewSizeFollowsATunedOneAndIsRight) {
  const Context tuned({.backend = GetParam()});
  const auto plan_and_check = [&](const char* size) {
    const Spec spec =
        parse_spec(std::string("convbn c=32 k=32 r=3 pad=1 act=relu mode=frozen dtype=f16 ") + size);
    const LayerCheck check = check_layer(spec, generate_inputs(spec), {.contexts = {tuned}});
    EXPECT_TRUE(check.passed) << check;
    return tuned.plan(spec.layer, spec.input).report();
  };
  plan_and_check("n=4 h=10 w=10");
  for (const OpReport& op : plan_and_check("n=3 h=13 w=7").ops) {
    if (op.op.find("n=3") == std::string::npos) continue;
    for (const CandidateReport& run : op.runs) EXPECT_EQ(run.microseconds, 0) << op.op;
  }
}

TEST_P(Calls, TwoThreadsShareOneContext) {
  const Context shared = repeatable();
  const auto wanted = step(Rig(shared, kBlock));
  const auto work = [&] {
    for (int i = 0; i < 5; ++i) EXPECT_TRUE(step(Rig(shared, kBlock), i == 2) == wanted);
  };
  std::thread other(work);
  work();
  other.join();
}

INSTANTIATE_TEST_SUITE_P(On, Calls, kEveryBackend, backend_name);

}  // namespace
}  // namespace twinfuse::test
