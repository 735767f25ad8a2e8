// Conv + bias, or a bias add alone, on one 8x8 image: right values, and a reason for each fusion that is
// refused.
#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

std::vector<std::string> specs(int channels) {
  const std::string count = std::to_string(channels), input = " n=1 h=8 w=8 c=" + count;
  const std::string conv = "convbias" + input + " r=3 pad=1 k=" + count, bias = "bias" + input;
  return {conv + " dtype=f16", conv + " dtype=f32", conv + " dtype=f32 tf32=0", bias + " dtype=f16",
          bias + " dtype=f32"};
}

class SmallConvBias : public OnBackend {};

TEST_P(SmallConvBias, IsRightWithEightChannels) {
  for (const std::string& spec : specs(8)) expect_right(GetParam(), spec);
}

TEST_P(SmallConvBias, IsRightWithThreeChannels) {
  for (const std::string& spec : specs(3)) expect_right(GetParam(), spec);
}

TWINFUSE_ON_EVERY_BACKEND(SmallConvBias);

// Some engines take such shapes, so a fusion may run; but if it does not, the report must say why.
class SmallConvBiasReport : public OnBackend {};

TEST_P(SmallConvBiasReport, ShowsOnePlanOrARefusal) {
  const Context shared = context();
  for (const int channels : {8, 3}) {
    for (const std::string& spec : specs(channels)) {
      const PlanReport report = explain(shared, spec);
      const OpReport op = find_op(report, false, "bias");
      EXPECT_THAT(refusals(op), Each(Not(IsEmpty()))) << report;
      EXPECT_TRUE(op.runs.size() == 1 || !refusals(op).empty()) << report;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, SmallConvBiasReport, kGpuBackends, backend_name);

TEST(GpuSmallConvBias, TheGraphApiFusesThreeChannelsOrGivesTheRule) {
  TWINFUSE_NEED_GPU();
  const Context context({.backend = BackendChoice::kGraph, .tune = false});
  for (const std::string& spec : specs(3)) {
    const PlanReport report = explain(context, spec);
    const OpReport op = find_op(report, false, "bias");
    if (op.runs.size() == 1 && op.runs[0].backend == "graph") continue;
    EXPECT_THAT(refusals(op, "graph"), Contains(HasSubstr("multiple of"))) << report;
  }
}

}  // namespace
}  // namespace twinfuse::test
