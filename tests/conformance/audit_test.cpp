// A checked call compares each block with its plain schedule, whatever the data, and sees faults that leave
// every op right.
#include "base/text.hpp"
#include "compat/lab.hpp"
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using FaultKind = PlantedFault::Kind;

// Under auto it has every fusion across members, and the Gram form.
constexpr const char* kAuditedNetwork =
    "convbn n=4 c=3 h=24 w=24 k=32 r=3 pad=1 act=relu dtype={}; maxpool r=3 stride=2 pad=1; bottleneck "
    "width=8 k=32; "
    "bottleneck width=16 k=64 stride=2; basic; avgpool; linear k=8";
constexpr int kAuditedRegions = 4;

Spec audited_network(DType dtype) {
  std::string text = kAuditedNetwork;
  return parse_spec(text.replace(text.find("{}"), 2, to_string(dtype)));
}

// The reference backend fuses nothing, so the lab's CPU backends stand in for auto.
class Audit : public OnBackend {
 protected:
  Context open(const PlantedFault& fault = {}) {
    const bool on_cpu = GetParam() == BackendChoice::kReference;
    const ContextOptions options{
        .backend = on_cpu ? BackendChoice::kAuto : GetParam(), .tune = false, .fault = fault};
    return on_cpu ? lab_.context(options) : Context(options);
  }

 private:
  Lab lab_{everything};
};

TEST_P(Audit, TakesAllRegionsAtFirstAndThenOneInTurn) {
  const Context context = open();
  const Rig rig(context, audited_network(DType::kF16), {});
  const Rig unchecked(context, audited_network(DType::kF16), {});
  for (int step = 0; step < 3; ++step) {
    rig.forward(true);
    rig.backward(true);
    unchecked.forward();
    EXPECT_EQ(context.check_summary().regions, 2 * kAuditedRegions + step);
  }
  EXPECT_EQ(context.check_summary().skipped, 0);
  EXPECT_LT(relative_error(rig.get("0.bn.running_var"), unchecked.get("0.bn.running_var")), 1e-5);
}

TEST_P(Audit, RaisesNoAlarmOnAnyKindOfData) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    const Context context = open();
    const Spec spec = audited_network(dtype);
    for (const InputKind kind :
         {InputKind::kNoise, InputKind::kHarsh, InputKind::kFlat, InputKind::kConstant}) {
      SCOPED_TRACE(core::text(to_string(dtype), " on ", to_string(kind)));
      EXPECT_NO_THROW(run_layer(context, spec, generate_inputs_of_kind(spec, 1, kind), true));
    }
    EXPECT_GT(context.check_summary().regions, 2 * kAuditedRegions);
  }
}

// As after a linear bottleneck, in MobileNetV2's first step.
TEST_P(Audit, RaisesNoAlarmOverAMeanThatIsZero) {
  Rig rig(open(), "batchnorm n=8 c=16 h=32 w=32 dtype=f16; convbn k=96 r=1 act=relu");
  rig.fill("0.bn.bias", 0);
  rig.fill("1.bn.running_mean", 0);
  EXPECT_NO_THROW(rig.forward(true));
}

// The gradient that a training norm hands back sums to zero, so all that is left depends on the terms' order.
TEST_P(Audit, RaisesNoAlarmOverABiasGradientWhoseTermsCancel) {
  const Spec spec = parse_spec(
      "network n=3 c=3 h=4 w=4 dtype=f32; batchnorm name=a; conv name=b k=3 r=1; batchnorm name=c; "
      "batchnorm name=d in=a; activation act=sigmoid; conv name=e k=3 r=1; batchnorm name=f; add in=f,c");
  const Context context = open();
  for (std::uint64_t seed = 0; seed < 8; ++seed)
    EXPECT_NO_THROW(
        run_layer(context, spec, generate_inputs_of_kind(spec, seed, InputKind::kConstant), true));
  EXPECT_GT(context.check_summary().regions, 0);
}

TEST_P(Audit, CatchesAWrongWiring) {
  for (const char* layer : {"0.bn", "2.bn1", "3.bn3", "3.downsample.1", "4.bn2"}) {
    SCOPED_TRACE(layer);
    const Spec spec = audited_network(DType::kBF16);
    const std::string block = core::text("layer ", layer[0], ",");
    const Rig checked_forward(open({FaultKind::kWrongWiring, layer}), spec, {});
    EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { checked_forward.forward(true); }),
                AllOf(HasSubstr(block), HasSubstr("plain schedule")));
  }
}

TEST_P(Audit, CatchesABackwardPassThatIsGivenAnotherInput) {
  Rig rig(open(), "basic n=4 c=16 h=8 w=8 dtype=f16");
  rig.forward();
  const Values x = rig.get("x");
  rig.set("x", [&](std::size_t i) { return x[x.size() - 1 - i]; });
  EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.backward(true); }), HasSubstr("whole backward pass"));
}

TEST_P(Audit, LetsRunningStatisticsMoveBetweenAFrozenNormsPasses) {
  const Context context = open();
  Rig rig(context, "basic n=4 c=16 h=8 w=8 dtype=f16 mode=frozen");
  const Rig unmoved(context, "basic n=4 c=16 h=8 w=8 dtype=f16 mode=frozen");
  unmoved.forward();
  unmoved.backward(true);
  EXPECT_EQ(context.check_summary().regions, 1);
  rig.forward();
  rig.fill("bn1.running_mean", 2);
  rig.fill("bn1.running_var", 3);
  rig.backward(true);
  EXPECT_EQ(context.check_summary().skipped, 1);
}

TEST_P(Audit, CatchesStatisticsThatAreNotThoseOfTheStoredTensor) {
  for (const char* type : {"f16", "bf16"}) {
    Rig rig(open({FaultKind::kUnroundedStatistics}), core::text("batchnorm n=4 c=16 h=8 w=8 dtype=", type));
    const Values x = rig.get("x");
    rig.set("x", [&](std::size_t i) { return 1 + (i < 64 ? x[i] : 0); });
    EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }), HasSubstr("mean["));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Audit, kEveryBackend, backend_name);

}  // namespace
}  // namespace twinfuse::test
