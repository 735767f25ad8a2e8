// Legacy against graph over 20 optimizer steps, for each block and type.
#include <cmath>

#include "base/text.hpp"
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

constexpr int kSteps = 20;

const std::map<std::string, std::string> kBlocks{
    {"convbn", "convbn n=8 c=32 h=12 w=12 k=32 r=3 pad=1 act=relu residual=1"},
    {"basic", "basic n=8 c=32 h=12 w=12"},
    {"basic_projection", "basic n=8 c=16 h=24 w=24 k=32 stride=2"},
    {"bottleneck", "bottleneck n=8 c=128 h=12 w=12 width=32"},
    {"bottleneck_projection", "bottleneck n=8 c=64 h=24 w=24 width=32 stride=2"}};

struct Trajectory {
  Values losses;
  Values movement;  // Of all parameters and running statistics.
};

// SGD with momentum on the squared distance to a fixed random target.
Trajectory train(const Context& context, const std::string& spec, const Rig& start, bool check) {
  Rig rig(context, spec);
  rig.copy_inputs(start);
  const Values target = start.get("dy");
  const auto count = static_cast<double>(target.size());
  std::map<std::string, Values> velocities;
  Trajectory run;
  for (int step = 0; step < kSteps; ++step) {
    rig.forward(check);
    Values dy = rig.get("y");
    double& loss = run.losses.emplace_back();
    for (std::size_t i = 0; i < dy.size(); ++i) {
      dy[i] -= target[i];
      loss += dy[i] * dy[i] / 2 / count;
    }
    rig.set("dy", dy);
    rig.backward(check);
    for (const ParameterInfo& info : rig.plan().parameters()) {
      if (!info.trainable()) continue;
      const Values values = rig.get(info.name), gradient = rig.get("grad." + info.name);
      Values& velocity = velocities.try_emplace(info.name, values.size()).first->second;
      rig.set(info.name, [&](std::size_t i) {
        return values[i] - 0.2 * (velocity[i] = 0.9 * velocity[i] + gradient[i] / count);
      });
    }
  }
  for (const ParameterInfo& info : rig.plan().parameters()) {
    const Values now = rig.get(info.name), before = start.get(info.name);
    for (std::size_t i = 0; i < now.size(); ++i) run.movement.push_back(now[i] - before[i]);
  }
  return run;
}

class GpuTraining : public ::testing::TestWithParam<std::tuple<std::string, DType>> {};

TEST_P(GpuTraining, LegacyAndGraphAgree) {
  TWINFUSE_NEED_GPU();
  const auto [block, dtype] = GetParam();
  const auto spec = [&, name = block](DType type) {
    return core::text(kBlocks.at(name), " dtype=", to_string(type));
  };
  const Rig start(cpu(), spec(dtype));
  // The yardstick is how far the plain computation strays from f64. f16 stands for TF32, whose mantissa it
  // has.
  const Trajectory exact = train(cpu(), spec(DType::kF64), start, false);
  const Trajectory plain = train(cpu(), spec(dtype == DType::kF32 ? DType::kF16 : dtype), start, false);
  const double limit = 4 * relative_error(plain.movement, exact.movement);
  ASSERT_LT(exact.losses.back(), 0.95 * exact.losses.front());
  ASSERT_LT(limit, 0.1);

  std::vector<Trajectory> runs;
  for (const BackendChoice backend : {BackendChoice::kLegacy, BackendChoice::kGraph}) {
    SCOPED_TRACE(to_string(backend));
    const Context context({.backend = backend, .tune = false});
    runs.push_back(train(context, spec(dtype), start, true));
    EXPECT_LT(relative_error(runs.back().movement, exact.movement), limit);
    const CheckSummary summary = context.check_summary();
    EXPECT_EQ(summary.skipped, 0);
    std::int64_t across = 0;
    for (const PairCount& pair : summary.pairs) {
      const bool both_apis = pair.backend == to_string(backend) && pair.other_backend != "oracle";
      across += both_apis ? pair.convolutions : 0;
    }
    const auto convolutions =
        std::ranges::count(start.plan().parameters(), ParameterKind::kConvWeight, &ParameterInfo::kind);
    EXPECT_EQ(across, convolutions * 3 * kSteps) << summary;
  }
  EXPECT_LT(relative_error(runs[0].movement, runs[1].movement), limit);
  EXPECT_LT(relative_error(runs[0].losses, runs[1].losses), dtype == DType::kBF16 ? 1e-2 : 1e-3);
}

INSTANTIATE_TEST_SUITE_P(On, GpuTraining,
                         ::testing::Combine(::testing::Values("convbn", "basic", "basic_projection",
                                                              "bottleneck", "bottleneck_projection"),
                                            kEveryType),
                         [](const auto& each) {
                           return core::text(std::get<0>(each.param), "_",
                                             to_string(std::get<1>(each.param)));
                         });

}  // namespace
}  // namespace twinfuse::test
