#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "compat/select/survey.hpp"
#include "reference/backend.hpp"
#include "support/gpu.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse {
namespace {

using core::Op;
using core::OpKind;
using testing::ContainsRegex;
using testing::HasSubstr;

// The CPU backend under another name, with what it offers changed by a rule.
class Imitation : public core::Backend {
 public:
  using Rule = std::function<core::Offer(const Op&, core::Offer right)>;

  Imitation(std::string name, Rule rule) : name_(std::move(name)), rule_(std::move(rule)) {}
  std::string_view name() const override { return name_; }
  core::Offer offer(const Op& op, bool deterministic) const override {
    return rule_(op, cpu_->offer(op, deterministic));
  }

 private:
  std::string name_;
  Rule rule_;
  std::shared_ptr<core::Backend> cpu_ = reference::make_backend();
};

core::Candidate idle() {
  return core::ready_candidate("idle", 0, [](const core::Args&, void*, Stream) {});
}

core::Offer quirky(const Op& op, core::Offer right) {
  if (op.prologue.affine && op.shape.c % 2 == 1) return {{idle()}};
  if (op.prologue.affine && op.dtype == DType::kBF16) return core::refuse("no prologue in bf16");
  if (op.kind == OpKind::kLayerNorm) return {};
  if (op.kind == OpKind::kTail) right.candidates.insert(right.candidates.begin(), idle());
  if (op.kind == OpKind::kFinalize) {
    return {{core::ready_candidate("late", 0, [](const core::Args&, void*, Stream) {
      throw Error(ErrorCode::kDevice, "refused at execution");
    })}};
  }
  return right;
}

FusionCell cell_of(const std::vector<FusionRow>& rows, const std::string& fusion, const std::string& backend,
                   DType dtype) {
  for (const FusionRow& row : rows) {
    for (const FusionCell& cell : row.cells) {
      if (row.fusion == fusion && cell.backend == backend && cell.dtype == dtype) return cell;
    }
  }
  throw std::out_of_range(fusion);
}

TEST(Doctor, TellsWorkingRefusedAndWrongApart) {
  compat::Platform platform = compat::open_platform(BackendChoice::kReference, -1);
  platform.backends = {
      std::make_shared<Imitation>("native", [](const Op&, core::Offer right) { return right; }),
      std::make_shared<Imitation>("quirky", quirky)};
  const Diagnosis diagnosis{.fusions = compat::survey_fusions(platform, {"quirky"})};
  const auto expect = [&](const std::string& fusion, DType dtype, Support support,
                          const std::string& reason) {
    FusionCell cell = cell_of(diagnosis.fusions, fusion, "quirky", dtype);
    EXPECT_EQ(to_string(cell.support), to_string(support)) << fusion;
    EXPECT_THAT(cell.reason, HasSubstr(reason)) << fusion;
    EXPECT_EQ(cell.reason.empty(), support == Support::kWorks) << fusion;
    return cell;
  };
  expect("prologue + conv", DType::kF16, Support::kWorks, "");
  // Its parts would run, and so would the helper, but neither is this backend's fusion.
  expect("prologue + conv", DType::kBF16, Support::kRefused, "no prologue in bf16");
  expect("layer norm", DType::kF32, Support::kRefused, "no such operation");
  expect("BN finalize", DType::kF16, Support::kRefused, "refused at execution");
  EXPECT_EQ(expect("prologue + conv, odd channels", DType::kF16, Support::kWrong, "y").plan, "idle");
  EXPECT_NE(expect("scale + bias + add + ReLU", DType::kF32, Support::kWorks, "").plan, "idle");

  const std::string printed = (std::ostringstream() << diagnosis).str();
  EXPECT_THAT(printed, ContainsRegex("quirky f16 +quirky bf16 +quirky f32\n"));
  EXPECT_THAT(printed, ContainsRegex(R"(prologue \+ conv +works +refused \[1\] +works)"));
  EXPECT_THAT(printed, ContainsRegex(R"(weight gradient +works +refused \[1\] +works)"));
  EXPECT_THAT(printed, HasSubstr("[1] no prologue in bf16\n"));
  const nlohmann::json cells = nlohmann::json::parse(to_json(diagnosis)).at("fusions");
  EXPECT_EQ(cells.size(), 3 * diagnosis.fusions.size());
  EXPECT_EQ(cells.at(4).at("reason"), "no prologue in bf16");
}

TEST(DoctorGpu, FindsEveryLibraryAndTriesBothApis) {
  TWINFUSE_NEED_GPU();
  const Diagnosis diagnosis = diagnose();
  ASSERT_TRUE(diagnosis.on_gpu) << diagnosis;
  for (const Component& each : diagnosis.components) {
    if (each.name == "plan cache") continue;
    EXPECT_NE(each.found, "") << each.name;
    EXPECT_EQ(each.problem, "") << each.name;
  }
  for (const char* backend : {"legacy", "graph"}) {
    EXPECT_EQ(cell_of(diagnosis.fusions, "conv + bias + ReLU", backend, DType::kF16).support, Support::kWorks)
        << diagnosis;
  }
  EXPECT_EQ(cell_of(diagnosis.fusions, "layer norm", "legacy", DType::kF16).support, Support::kRefused);
  EXPECT_THAT(to_json(diagnosis), testing::Not(HasSubstr("could not be tried")));
}

}  // namespace
}  // namespace twinfuse
