// Conv + BN statistics and then the backward pass, for a user who does not know which API to use.
#include <set>

#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::IsSupersetOf;

constexpr const char* kSpec = "convbn n=8 c=64 h=14 w=14 k=64 r=3 pad=1 act=relu dtype=f16";

class ConvAndStatistics : public OnBackend {};

TEST_P(ConvAndStatistics, IsRightForwardAndBackward) { expect_right(GetParam(), kSpec); }

TWINFUSE_ON_EVERY_BACKEND(ConvAndStatistics);

std::int64_t convolutions_compared(const CheckSummary& summary, std::string_view backend,
                                   std::string_view other) {
  for (const PairCount& pair : summary.pairs) {
    if (pair.backend == backend && pair.other_backend == other) return pair.convolutions;
  }
  return 0;
}

TEST(GpuWhichApi, ACheckRunsBothAndComparesEachWithTheOther) {
  TWINFUSE_NEED_GPU();
  const Spec spec = parse_spec(kSpec);
  const LayerCheck check = check_layer(spec, generate_inputs(spec), {.context = {.tune = false}});
  EXPECT_TRUE(check.passed) << check;
  ASSERT_EQ(check.backends.size(), 2);
  // The convolution and its two gradients.
  EXPECT_GE(convolutions_compared(check.backends[0].ops, "legacy", "graph"), 3) << check;
  EXPECT_GE(convolutions_compared(check.backends[1].ops, "graph", "legacy"), 3) << check;
}

TEST(GpuWhichApi, EachReportsATimeForAllThatItRuns) {
  TWINFUSE_NEED_GPU();
  for (const BackendChoice backend : {BackendChoice::kLegacy, BackendChoice::kGraph}) {
    const PlanReport report = explain(Context({.backend = backend, .cache_directory = ""}), kSpec);
    EXPECT_EQ(find_op(report, false, "conv_forward").runs.at(0).backend, to_string(backend)) << report;
    for (const OpReport& op : report.ops) {
      for (const CandidateReport& run : op.runs) EXPECT_GT(run.microseconds, 0) << run.op;
    }
  }
}

// Whatever the times are, the report must agree with the choice.
TEST(GpuWhichApi, AutoTimesBothAndReportsTheFaster) {
  TWINFUSE_NEED_GPU();
  const PlanReport report = explain(Context({.cache_directory = ""}), kSpec);
  const OpReport op = find_op(report, true, "weight_grad");
  ASSERT_EQ(op.runs.size(), 1) << report;
  std::set<std::string> timed{op.runs[0].backend};
  EXPECT_GT(op.runs[0].microseconds, 0) << report;
  for (const CandidateReport& other : op.rejected) {
    if (other.verdict != Verdict::kSlower) continue;
    timed.insert(other.backend);
    EXPECT_GE(other.microseconds, op.runs[0].microseconds) << report;
  }
  EXPECT_THAT(timed, IsSupersetOf({"legacy", "graph"})) << report;
}

}  // namespace
}  // namespace twinfuse::test
