// What each mode runs, what is kept between plans, and the report; on backends that follow a script.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "compat/lab.hpp"
#include "io/scratch_folder.hpp"
#include "shim/fused_call.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

using nlohmann::json;
using shim::ShimMode;
using testing::HasSubstr;

class ShimModes : public testing::Test {
 protected:
  ShimModes() { setenv("TWINFUSE_CACHE_DIR", (folder / "cache").c_str(), 1); }
  ~ShimModes() override { setenv("TWINFUSE_CACHE_DIR", usual_cache_.c_str(), 1); }

  std::unique_ptr<Site> open(ShimMode mode, const std::string& report_name = "report.json") {
    shim::Machine machine = Site::cpu_machine();
    machine.open = [this](BackendChoice choice, int) { return lab.platform(choice); };
    machine.is_capturing = [this](Stream) { return capturing; };
    return Site::on_cpu({mode, folder / report_name}, machine);
  }

  json plans() const { return json::parse(folder.read("report.json")).at("plans"); }

  // Legacy's plan is the fastest, and native's the slowest.
  static Script with_legacy_flaw(Flaw flaw) {
    return [flaw](const std::string& backend, const core::Op& op) {
      return backend == "legacy"
                 ? Ways{{"plan", 1, op.kind == core::OpKind::kConvForward ? flaw : Flaw::kNone}}
                 : Ways{{"plan", backend == "graph" ? 2.0 : 3.0}};
    };
  }

  ScratchFolder folder;
  Lab lab{with_legacy_flaw(Flaw::kNone)};
  bool capturing = false;

 private:
  std::string usual_cache_ = shim::variable("TWINFUSE_CACHE_DIR");
};

TEST_F(ShimModes, AutoTakesTheFastestPlanThatIsRight) {
  EXPECT_EQ(FusedCall(*open(ShimMode::kAuto), cases_of(0)[0]).run(), "");
  EXPECT_EQ(plans()[0]["runs"][0]["backend"], "legacy");

  lab.script = with_legacy_flaw(Flaw::kBorderRow);
  EXPECT_EQ(FusedCall(*open(ShimMode::kAuto), cases_of(0)[0]).run(), "");
  EXPECT_EQ(plans()[0]["runs"][0]["backend"], "graph");
  EXPECT_EQ(plans()[0]["rejected"][0]["verdict"], "wrong");
}

TEST_F(ShimModes, GraphNeverAsksTheLegacyApi) {
  const auto site = open(ShimMode::kGraph);
  for (const int op : {0, 1, 2, 3, 5, 6}) EXPECT_EQ(FusedCall(*site, cases_of(op)[0]).run(), "");
  EXPECT_GT(lab.count(Lab::Event::kRun, "graph/"), 0);
  EXPECT_EQ(lab.count(Lab::Event::kOffer, "legacy "), 0);
}

TEST_F(ShimModes, LegacyOpensNoBackend) {
  EXPECT_EQ(FusedCall(*open(ShimMode::kLegacy), cases_of(5)[0]).run(), "");
  EXPECT_EQ(lab.count(Lab::Event::kOffer), 0);
  EXPECT_EQ(plans()[0]["runs"][0]["backend"], "cudnn");
}

TEST_F(ShimModes, CheckLogsAPlanThatGoesWrongOnTheProgramsData) {
  lab.script = with_legacy_flaw(Flaw::kBorderRow);
  lab.flaws_show = false;
  const auto site = open(ShimMode::kCheck);
  FusedCall call(*site, cases_of(0)[0]);
  EXPECT_EQ(call.run(), "");
  EXPECT_EQ(site->take_log(), "");

  lab.flaws_show = true;
  EXPECT_EQ(call.execute(), CUDNN_STATUS_SUCCESS);
  EXPECT_THAT(site->take_log(),
              testing::ContainsRegex("Mismatch.*CONV_BNSTATS.*y\\[0, 7, .*legacy is wrong"));
  site->shim.finish();
  EXPECT_THAT(site->take_log(), HasSubstr("2 op comparisons, 1 mismatches"));
}

TEST_F(ShimModes, CheckPassesOverCallsThatAreCapturedOrInPlace) {
  const auto site = open(ShimMode::kCheck);
  FusedCall call(*site, cases_of(5)[0]);
  ASSERT_EQ(call.make(), CUDNN_STATUS_SUCCESS);
  lab.forget();
  capturing = true;
  EXPECT_EQ(call.execute(), CUDNN_STATUS_SUCCESS);
  EXPECT_THAT(site->take_log(), HasSubstr("captured in a CUDA graph are not checked"));
  capturing = false;
  call.variant(CUDNN_PTR_YDATA, call.pointer(core::Port::kX));
  EXPECT_EQ(call.execute(), CUDNN_STATUS_SUCCESS);
  EXPECT_THAT(site->take_log(), HasSubstr("work in place are not checked"));
  EXPECT_EQ(lab.count(Lab::Event::kRun), 2);
}

TEST_F(ShimModes, OnlyAKnownPlanCanBeMadeDuringACapture) {
  const auto site = open(ShimMode::kAuto);
  EXPECT_EQ(FusedCall(*site, cases_of(0)[0]).run(), "");
  lab.forget();
  capturing = true;
  EXPECT_EQ(FusedCall(*site, cases_of(0)[0]).run(), "");
  EXPECT_THAT(FusedCall(*site, cases_of(1)[0]).run(), HasSubstr("Run one step before the capture"));
  EXPECT_EQ(lab.count(Lab::Event::kOffer), 0);
  EXPECT_EQ(lab.count(Lab::Event::kRun), 1);
}

TEST_F(ShimModes, AnOpThatNothingGetsRightIsRefusedWithTheReasons) {
  lab.script = [](const std::string&, const core::Op&) { return Ways{{"plan", 1, Flaw::kRefusesToBuild}}; };
  EXPECT_THAT(FusedCall(*open(ShimMode::kAuto), cases_of(5)[0]).run(),
              testing::ContainsRegex("NOT_SUPPORTED. No plan is right for tail.*refused at build"));
}

TEST_F(ShimModes, OnlyGraphKeepsAnF16ScaleBesideStatistics) {
  for (const ShimMode mode : {ShimMode::kAuto, ShimMode::kGraph}) {
    const auto site = open(mode);
    EXPECT_EQ(FusedCall(*site, cases_of(0)[0]).run(), "");
    const std::string op = plans()[0]["runs"][0]["op"];
    EXPECT_EQ(op.find("scale=f16") != std::string::npos, mode == ShimMode::kGraph) << op;
  }
}

// Frameworks assert this, and then pass anything for the workspace.
TEST_F(ShimModes, FinalizingNeedsNoWorkspace) {
  const auto site = open(ShimMode::kAuto);
  for (const int op : {2, 3}) {
    for (const DType dtype : {DType::kF16, DType::kF32}) {
      for (const bool aligned : {true, false}) {
        Case each = cases_of(op, dtype)[0];
        each.aligned = aligned;
        FusedCall call(*site, each);
        EXPECT_EQ(call.run(), "");
        EXPECT_EQ(call.workspace_bytes(), 0);
      }
    }
  }
}

TEST_F(ShimModes, APlanRunsOnTheGpuThatIsCurrent) {
  int current = 0;
  std::map<int, Lab> labs;
  shim::Machine machine = Site::cpu_machine();
  machine.current_device = [&] { return current; };
  machine.open = [&](BackendChoice choice, int device) {
    const Ways ways{{.workspace_bytes = device == 2 ? 4096U : 0U}};
    const Script script = [ways](const std::string& /*backend*/, const core::Op& /*op*/) {
      return Ways(ways);
    };
    return labs.try_emplace(device, script).first->second.platform(choice);
  };
  const auto site = Site::on_cpu({}, machine);
  FusedCall call(*site, cases_of(5)[0]);
  ASSERT_EQ(call.make(), CUDNN_STATUS_SUCCESS);
  labs.at(0).forget();
  current = 1;
  EXPECT_EQ(call.execute(), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(call.faults(), "");
  EXPECT_EQ(labs.at(0).count(Lab::Event::kRun), 0);
  current = 2;
  EXPECT_EQ(call.execute(), CUDNN_STATUS_BAD_PARAM);
  EXPECT_THAT(site->take_log(), HasSubstr("made on another GPU. On GPU 2 it needs a workspace"));
}

TEST_F(ShimModes, ScalarsCanChangeBetweenCalls) {
  const auto site = open(ShimMode::kAuto);
  FusedCall call(*site, cases_of(2)[0]);
  ASSERT_EQ(call.make(), CUDNN_STATUS_SUCCESS);
  lab.forget();
  for (int step = 100; step >= 4; --step) {
    call.reset();
    call.scalar(CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR, 1.0 / step);
    ASSERT_EQ(call.execute(), CUDNN_STATUS_SUCCESS);
    EXPECT_EQ(call.faults().empty(), 1.0 / step == kMomentum);
  }
  EXPECT_EQ(lab.count(Lab::Event::kRun), 97);
}

TEST_F(ShimModes, ThreadsShareIt) {
  const auto site = open(ShimMode::kAuto);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (const int op : {2, 5, 6, 2}) EXPECT_EQ(FusedCall(*site, cases_of(op)[0]).run(), "");
    });
  }
}

TEST_F(ShimModes, TheReportHasEachDistinctPlanWithItsLayer) {
  const auto site = open(ShimMode::kAuto);
  for (const int op : {0, 2, 0, 3, 5, 6}) EXPECT_EQ(FusedCall(*site, cases_of(op)[0]).run(), "");
  Case nchw = cases_of(1, DType::kBF16)[0];
  nchw.form = Form::kNchw;
  FusedCall call(*site, nchw);
  EXPECT_EQ(call.make(), CUDNN_STATUS_SUCCESS);
  call.constant(CUDNN_PARAM_XDESC, nullptr);
  EXPECT_EQ(call.make(), CUDNN_STATUS_BAD_PARAM);
  site->shim.finish();

  const json all = plans();
  ASSERT_EQ(all.size(), 7);
  EXPECT_EQ(all[0]["made"], 2);
  EXPECT_EQ(all[0]["executed"], 2);
  EXPECT_EQ(all[0]["spec"], "batchnorm n=2 c=32 h=8 w=6 dtype=f16 act=relu; convbn k=64 r=3 stride=1 pad=1");
  EXPECT_EQ(all[1]["spec"], "batchnorm n=32 c=96 h=1 w=1 dtype=f16");
  EXPECT_EQ(all[2]["spec"], "batchnorm n=1 c=96 h=1 w=1 dtype=f16 mode=eval");
  for (const int i : {3, 4})
    EXPECT_EQ(all[i]["spec"], "batchnorm n=3 c=96 h=5 w=7 dtype=f16 act=relu residual=1");
  EXPECT_EQ(all[5]["executed"], 0);
  EXPECT_THAT(all[5]["converted"], testing::Contains("CUDNN_PTR_XDATA"));
  EXPECT_THAT(all[6]["refusal"].get<std::string>(), HasSubstr("CUDNN_PARAM_XDESC is not set"));
}

TEST_F(ShimModes, EverySpecInTheReportIsALayer) {
  const auto site = open(ShimMode::kLegacy);
  for (const int op : {0, 1, 2, 3, 5, 6}) {
    for (const Case& each : cases_of(op)) FusedCall(*site, each).make();
  }
  ASSERT_GT(plans().size(), 70);
  for (const json& plan : plans())
    EXPECT_NO_THROW(parse_spec(plan["spec"].get<std::string>())) << plan["spec"];
}

TEST_F(ShimModes, AReportThatCannotBeWrittenOnlyCostsAMessage) {
  const auto site = open(ShimMode::kAuto, "missing/report.json");
  EXPECT_EQ(FusedCall(*site, cases_of(3)[0]).run(), "");
  EXPECT_THAT(site->take_log(), HasSubstr("TWINFUSE_FUSEDOPS_REPORT cannot be written"));
}

}  // namespace
}  // namespace twinfuse::test
