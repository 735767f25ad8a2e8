// The profile of a plan, on every backend.
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

using ::testing::Contains;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

class Profiles : public OnBackend {
 protected:
  static constexpr const char* kBlock = "basic n=4 c=32 h=10 w=10 dtype=f16";
};

TEST_P(Profiles, ListWhatRunsWithItsRoofline) {
  const Rig rig(context(), kBlock);
  const Profile result = profile(rig.plan(), rig.forward_args(), rig.backward_args());
  std::vector<std::string> planned, timed;
  for (const OpReport& op : rig.plan().report().ops) {
    for (const CandidateReport& run : op.runs) planned.push_back(op.layer + run.op + run.backend + run.plan);
  }
  for (const OpProfile& op : result.ops) {
    EXPECT_GT(op.microseconds, 0) << op.op;
    EXPECT_DOUBLE_EQ(op.roofline_microseconds,
                     1e6 * std::max(op.bytes / result.bytes_per_second, op.flops / result.flops_per_second));
    if (op.op != "convert") timed.push_back(op.layer + op.op + op.backend + op.plan);
    if (op.op.starts_with("weight_grad")) {
      EXPECT_TRUE(op.backward);
      EXPECT_EQ(op.flops, 2.0 * 400 * 32 * 32 * 9);
      EXPECT_EQ(op.bytes, 2.0 * (2 * 400 * 32 + 32 * 32 * 9));
    }
  }
  EXPECT_EQ(timed, planned);
  // The rig's weights and their gradients are f32.
  EXPECT_THAT(result.ops, Contains(::testing::AllOf(Field(&OpProfile::layer, "grad.conv1.weight"),
                                                    Field(&OpProfile::bytes, 6.0 * 32 * 32 * 9))));
  EXPECT_GT(result.microseconds, 0);
}

TEST_P(Profiles, LeaveParametersAndRunningStatisticsAlone) {
  const Context shared({.backend = GetParam(), .deterministic = true});
  const Rig profiled(shared, kBlock), plain(shared, kBlock);
  BackwardArgs backward = profiled.backward_args();
  backward.on_gradient = [](std::size_t /*position*/) { ADD_FAILURE() << "The hook was called."; };
  profile(profiled.plan(), profiled.forward_args(), backward);
  for (const ParameterInfo& info : plain.plan().parameters())
    EXPECT_EQ(profiled.get(info.name), plain.get(info.name)) << info.name;
  plain.forward();
  plain.backward();
  EXPECT_EQ(profiled.get("dx"), plain.get("dx"));
}

TEST_P(Profiles, LeaveOutWhatDoesNotRun) {
  const Rig rig(context(), kBlock);
  BackwardArgs backward = rig.backward_args();
  backward.gradients = {};
  EXPECT_THAT(profile(rig.plan(), rig.forward_args(), backward).ops,
              Not(Contains(Field(&OpProfile::op, HasSubstr("weight_grad")))));
  const Profile eval = profile(context(), parse_spec("convbn n=2 c=8 h=4 w=4 k=8 r=1 residual=1 mode=eval"));
  EXPECT_THAT(eval.ops, Contains(Field(&OpProfile::op, HasSubstr("conv_forward"))));
  EXPECT_THAT(eval.ops, Not(Contains(Field(&OpProfile::backward, true))));
  EXPECT_TRUE(profile(context(), parse_spec("basic n=0 c=8 h=4 w=4")).ops.empty());
}

TEST_P(Profiles, RefuseWhatCannotBeRepeated) {
  const Rig rig(context(), kBlock);
  ForwardArgs forward = rig.forward_args();
  BackwardArgs backward = rig.backward_args();
  const auto refusal = [&] {
    return error_of(ErrorCode::kInvalidArgument, [&] { profile(rig.plan(), forward, backward); });
  };
  backward.accumulate = true;
  EXPECT_THAT(refusal(), HasSubstr("cannot accumulate"));
  backward.accumulate = false;
  forward.check = true;
  EXPECT_THAT(refusal(), HasSubstr("cannot be checked"));
  forward.check = false;
  forward.parameters = {};
  EXPECT_THAT(refusal(), HasSubstr("has 0 parameters"));
}

INSTANTIATE_TEST_SUITE_P(On, Profiles, kEveryBackend, backend_name);

TEST(ProfileReport, SumsByKindWithTheLargestGapFirst) {
  const Profile made{
      .ops = {{.layer = "a\"", .op = "tail n=1", .microseconds = 4000, .roofline_microseconds = 3500},
              {.layer = "b", .op = "stats n=1", .microseconds = 1000, .roofline_microseconds = 500},
              {.layer = "c", .op = "stats n=2", .microseconds = 2000, .roofline_microseconds = 1000},
              {.layer = "d", .op = "finalize n=2", .microseconds = 1000}}};
  EXPECT_THAT(::testing::PrintToString(made),
              HasSubstr("     3.000     37.5%     1.500      2.00     1.500         2  stats\n"
                        "     1.000     12.5%     0.000         -     1.000         1  finalize\n"
                        "     4.000     50.0%     3.500      1.14     0.500         1  tail\n"
                        "     8.000    100.0%     5.000      1.60     3.000         4  all\n"));
  EXPECT_THAT(to_json(made), HasSubstr(R"("layer":"a\"")"));
  EXPECT_THAT(to_json(made), HasSubstr(R"("roofline_microseconds":0.0,"ratio":null)"));
}

}  // namespace
}  // namespace twinfuse::test
