// On every backend, ranks together compute what one plan does on their joined batch.
#include "base/text.hpp"
#include "conformance/backends.hpp"
#include "sync_bn/ranks.hpp"

namespace twinfuse::test {
namespace {

// The layers share their shapes, so that a GPU plans few ops.
constexpr const char* kInput = " n=5 c=32 h=6 w=6 tf32=0";

class Synchronized : public OnBackend {
 protected:
  static std::vector<Ranks::Member> with_batches(const std::vector<std::int64_t>& batches) {
    std::vector<Ranks::Member> members;
    members.reserve(batches.size());
    for (const std::int64_t batch : batches) members.push_back({shared_context(GetParam()), batch});
    return members;
  }

  static void expect_right(const std::string& spec, const std::vector<std::int64_t>& batches = {3, 0, 2}) {
    SCOPED_TRACE(spec);
    Ranks ranks(with_batches(batches), spec);
    ranks.step();
    ranks.expect_as_joined(1e-5, 1e-4);
  }
};

TEST_P(Synchronized, BatchNorm) {
  expect_right(core::text("batchnorm", kInput));
  expect_right(core::text("batchnorm residual=1", kInput));
  expect_right(core::text("batchnorm act=relu residual=1", kInput));
}

TEST_P(Synchronized, ConvBnWithABias) {
  expect_right(core::text("convbn k=32 r=3 pad=1 act=relu bias=1", kInput));
}

TEST_P(Synchronized, BlocksWithProjections) {
  expect_right(core::text("basic k=64", kInput));
  expect_right(core::text("bottleneck width=32 k=64", kInput));
}

TEST_P(Synchronized, ANetworkWithAStem) {
  expect_right(
      "convbn n=5 c=3 h=24 w=24 k=32 r=7 stride=2 pad=3 act=relu tf32=0; maxpool r=3 stride=2 pad=1; basic; "
      "basic; avgpool; linear k=8");
}

TEST_P(Synchronized, OneValueAChannelOnEachRank) { expect_right("batchnorm n=4 c=32 h=1 w=1", {1, 1, 1, 1}); }

TEST_P(Synchronized, ALargeMean) {
  Ranks ranks(with_batches({3, 0, 2}), core::text("batchnorm", kInput), {}, 10'000);
  ranks.step();
  ranks.expect_as_joined(1e-2, 1e-2);
}

// The op-by-op check is the sharp one: in f16 a few ReLUs flip, which moves gradients by percents.
TEST_P(Synchronized, CheckedCallsInF16) {
  const Context& context = shared_context(GetParam());
  Ranks ranks(with_batches({3, 0, 3}), "basic n=6 c=32 h=6 w=6 dtype=f16; basic");
  const CheckSummary before = context.check_summary();
  ranks.step(true);
  ranks.expect_as_joined(1e-2, 1e-1);
  const CheckSummary after = context.check_summary();
  EXPECT_GT(after.comparisons, before.comparisons);
  EXPECT_EQ(after.skipped, before.skipped);
  EXPECT_EQ(after.mismatches, before.mismatches);

  const std::vector<std::string> checked = ranks.calls(0);
  ranks.step();
  EXPECT_EQ(ranks.calls(0), checked);
}

TEST_P(Synchronized, FewerThanTwoValuesInAllLeaveTheRunningStatistics) {
  for (const std::int64_t batch : {0, 1}) {
    Spec spec = parse_spec("convbn n=2 c=32 h=1 w=1 k=32 r=1 bias=1 tf32=0");
    spec.input.n = batch;
    const Rig rig(shared_context(GetParam()), spec, {.all_reduce = [](double*, std::size_t, Stream) {}});
    const Values mean = rig.get("bn.running_mean"), variance = rig.get("bn.running_var");
    rig.forward();
    rig.backward();
    EXPECT_EQ(rig.get("bn.running_mean"), mean);
    EXPECT_EQ(rig.get("bn.running_var"), variance);
    EXPECT_THAT(rig.get("grad.bn.weight"), ::testing::Each(::testing::DoubleNear(0, 1e-3)));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Synchronized, kEveryBackend, backend_name);

TEST(SynchronizedOnAGpu, EachRankOnAnotherBackend) {
  TWINFUSE_NEED_GPU();
  Ranks ranks({{shared_context(BackendChoice::kLegacy), 3},
               {shared_context(BackendChoice::kGraph), 3},
               {shared_context(BackendChoice::kAuto), 3}},
              "basic n=9 c=32 h=6 w=6 dtype=f16; basic");
  ranks.step();
  ranks.expect_as_joined(1e-2, 1e-1);
}

}  // namespace
}  // namespace twinfuse::test
