// Every op, type, layout and optional tensor against plain f64, on the CPU and on a GPU.
#include <gmock/gmock.h>

#include "base/text.hpp"
#include "shim/fused_call.hpp"
#include "support/gpu.hpp"

namespace twinfuse::test {
namespace {

using shim::ShimMode;
using testing::Combine;
using testing::Values;
using Setting = std::tuple<bool, ShimMode, DType, int>;  // The first says whether it is on a GPU.

class ShimResults : public testing::TestWithParam<Setting> {};

// In legacy mode, this holds cuDNN itself to the same definition: the rule at zero and the mask's packing.
TEST_P(ShimResults, AreRight) {
  const auto [on_gpu, mode, dtype, op] = GetParam();
  if (on_gpu) TWINFUSE_NEED_GPU();
  const auto site = on_gpu ? Site::on_gpu({mode}) : Site::on_cpu({mode});
  for (const Case& each : cases_of(op, dtype)) {
    if (mode == ShimMode::kLegacy && !each.cudnn_runs) continue;
    EXPECT_EQ(FusedCall(*site, each).run(), "") << "Case: " << each.name;
  }
  using enum core::Port;
  for (const auto& [of, input, output] :
       {std::tuple{2, kMoment1, kMean}, {5, kX, kY}, {5, kZ, kY}, {6, kDy, kDx}, {6, kDy, kDz}}) {
    if (of != op || mode == ShimMode::kLegacy) continue;
    for (const Case& each : cases_of(op, dtype)) {
      if (!each.ports.contains(input) || !each.ports.contains(output)) continue;
      FusedCall call(*site, each);
      call.overwrite(input, output);
      EXPECT_EQ(call.run(), "") << "Case: " << each.name << ", over " << core::name(input);
    }
  }
  if (mode != ShimMode::kCheck) return;
  site->shim.finish();
  const std::string log = site->take_log();
  EXPECT_THAT(log, testing::ContainsRegex("made [1-9][0-9]* op comparisons, 0 mismatches, 0 skipped")) << log;
}

std::string title(const testing::TestParamInfo<Setting>& info) {
  const auto [on_gpu, mode, dtype, op] = info.param;
  return core::text(to_string(mode), "_", to_string(dtype), "_op", op);
}

auto settings(bool on_gpu, const std::vector<ShimMode>& modes, const std::vector<DType>& types) {
  return Combine(Values(on_gpu), testing::ValuesIn(modes), testing::ValuesIn(types),
                 Values(0, 1, 2, 3, 5, 6));
}

constexpr DType kF16 = DType::kF16, kBF16 = DType::kBF16, kF32 = DType::kF32;

INSTANTIATE_TEST_SUITE_P(Cpu, ShimResults,
                         settings(false, {ShimMode::kAuto, ShimMode::kCheck}, {kF16, kBF16, kF32}), title);
INSTANTIATE_TEST_SUITE_P(StandIn, ShimResults, settings(false, {ShimMode::kLegacy}, {kF16, kF32}), title);
INSTANTIATE_TEST_SUITE_P(Gpu, ShimResults,
                         settings(true, {ShimMode::kAuto, ShimMode::kGraph, ShimMode::kCheck},
                                  {kF16, kBF16, kF32}),
                         title);
INSTANTIATE_TEST_SUITE_P(GpuCudnn, ShimResults, settings(true, {ShimMode::kLegacy}, {kF16, kF32}), title);

}  // namespace
}  // namespace twinfuse::test
