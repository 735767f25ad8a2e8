// The plan caches, in memory and on disk.
#include <gmock/gmock.h>

#include <thread>

#include "compat/lab.hpp"
#include "compat/select/selector.hpp"
#include "io/scratch_folder.hpp"
#include "support/op_run.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

namespace fs = std::filesystem;
using Event = Lab::Event;

Plan plan_conv(const Context& context) {
  return context.plan(ConvBn({.in_channels = 4, .out_channels = 8, .kernel = 3}), {2, 6, 6});
}

Script two_speeds(Flaw of_the_fast = Flaw::kNone) {
  return with_ways(kConv, {{"graph", {{"slow", 9}}}, {"legacy", {{"fast", 1, of_the_fast}}}});
}

TEST(MemoryCache, PlanningAgainAsksNoBackend) {
  Lab lab(two_speeds());
  const Context context = lab.context();
  plan_conv(context);
  lab.forget();
  EXPECT_EQ(runner(plan_conv(context), kConv), "legacy/fast");
  EXPECT_EQ(lab.count(Event::kOffer) + lab.count(Event::kBuild) + lab.count(Event::kRun), 0);
}

TEST(MemoryCache, FollowsNoPrecedentThatHasOtherParts) {
  Lab lab([](const std::string& /*backend*/, const core::Op& op) {
    return op.has_slices() && op.kind != core::OpKind::kCopy ? Ways{} : Ways{{}};
  });
  const compat::Platform platform = lab.platform(BackendChoice::kAuto);
  const ContextOptions options{.cache_directory = ""};
  compat::Selector selector(platform, options);
  compat::Selector::Session session(selector);
  core::Op op{.kind = core::OpKind::kAdd, .shape = {.c = 8}, .slices = {.x = {0, 24}}};
  const compat::ChoicePtr precedent = session.resolve(op, {});
  ASSERT_EQ(precedent->parts.size(), 2U);
  op.slices.y = {16, 32};
  EXPECT_EQ(session.follow({op}, {precedent}, {}).front()->parts.size(), 4U);
}

TEST(MemoryCache, DropsTheLeastRecentChoiceButNoPlanInUse) {
  constexpr int kCapacity = 4;
  Lab lab(basic_ops);
  const compat::Platform platform = lab.platform(BackendChoice::kAuto);
  const ContextOptions options{.cache_directory = ""};
  compat::Selector selector(platform, options, kCapacity);
  const auto resolve = [&](std::int64_t channels) {
    return compat::Selector::Session(selector).resolve({core::OpKind::kAdd, {.c = channels}}, {});
  };
  const compat::ChoicePtr held = resolve(1);
  for (int channels = 3; channels < 20; ++channels) {
    resolve(2);
    resolve(channels);
  }
  EXPECT_EQ(lab.live_plans(), kCapacity + 1);
  EXPECT_EQ(lab.count(Event::kBuild, " c=2 "), 1);
  EXPECT_NE(resolve(1), held);
  OpRun run(held->op);
  run.run(platform, *held);
  EXPECT_FALSE(run.compare_with_oracle().failed());
}

TEST(MemoryCache, AThousandShapesTakeNoMoreMemoryThanTheLargest) {
  Lab lab(basic_ops);
  const Context context = lab.context();
  const Rig pending(context, "batchnorm n=2 c=2 h=3 w=3 act=relu");
  pending.forward();
  pending.backward();
  const auto right = pending.results();

  Module module(context, GlobalAvgPool({.channels = 2}));
  const Buffer x = context.allocate(sizeof(float) * 2 * 25 * 40);
  module.forward({x.data(), DType::kF32, {1, 25, 40, 2}});
  const std::size_t bytes = context.memory_use().bytes;
  for (int i = 0; i < 1000; ++i) module.forward({x.data(), DType::kF32, {1, 1 + i / 40, 1 + i % 40, 2}});
  EXPECT_EQ(context.memory_use().bytes, bytes);
  pending.backward();
  EXPECT_EQ(pending.results(), right);
}

TEST(MemoryCache, AModulePlansAShortLastBatchOnce) {
  Lab lab(two_speeds());
  const Context context = lab.context();
  Module module(context, ConvBn({.in_channels = 4, .out_channels = 8}));
  const Buffer x = context.allocate(sizeof(float) * 8 * 3 * 3 * 4);
  std::vector<Plan> short_plans;
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (const std::int64_t n : {8, 8, 3}) module.forward({x.data(), DType::kF32, {n, 3, 3, 4}});
    short_plans.push_back(module.plan());
    EXPECT_EQ(lab.count(Event::kBuild, "fast conv_forward n=3 "), 1);
    // Copies of one plan share their shape.
    EXPECT_EQ(&short_plans.back().input_shape(), &short_plans.front().input_shape());
  }
}

class DiskCache : public testing::Test {
 protected:
  // Plans in a new context, as the next process would. Returns whether anything was timed.
  bool start(const std::string& winner = "legacy/fast") {
    lab.forget();
    EXPECT_EQ(runner(plan_conv(lab.context(options)), kConv), winner);
    return lab.timings > 0;
  }

  // As paths below `folder`.
  std::vector<std::string> files() const {
    std::vector<std::string> names;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder / "cache")) {
      if (entry.is_regular_file()) names.push_back(entry.path().string().substr((folder / "").size()));
    }
    return names;
  }

  void expect_recovery_from(const std::function<std::string(std::string)>& damage) {
    start();
    ASSERT_FALSE(files().empty());
    for (const std::string& name : files()) folder.write(name, damage(folder.read(name)));
    EXPECT_TRUE(start());
    EXPECT_FALSE(start());
  }

  // Every file has every `from` replaced.
  void expect_recovery_from(const std::string& from, const std::string& to) {
    SCOPED_TRACE(to);
    expect_recovery_from([&](std::string text) {
      for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
        text.replace(at, from.size(), to);
      }
      return text;
    });
  }

  ScratchFolder folder;
  ContextOptions options{.cache_directory = folder / "cache"};
  Lab lab{two_speeds()};
};

TEST_F(DiskCache, SavesTimingAndBuildingAndKeepsTheReport) {
  const std::string report = to_json(plan_conv(lab.context(options)).report());
  EXPECT_FALSE(start());
  EXPECT_EQ(lab.count(Event::kBuild, "graph/slow"), 0);
  EXPECT_EQ(to_json(plan_conv(lab.context(options)).report()), report);
}

TEST_F(DiskCache, AWinnerIsAdmittedAgain) {
  start();
  lab.script = two_speeds(Flaw::kBorderRow);
  start("graph/slow");
}

TEST_F(DiskCache, OneBackendChoiceDoesNotDecideForAnother) {
  start();
  options.backend = BackendChoice::kGraph;
  start("graph/slow");
  options.backend = BackendChoice::kAuto;
  EXPECT_FALSE(start());
}

TEST_F(DiskCache, CutShortOrCorruptCostsOnlyTuning) {
  expect_recovery_from([](const std::string& text) { return text.substr(0, text.size() / 2); });
  expect_recovery_from([](const std::string& /*text*/) { return ""; });
  expect_recovery_from([](const std::string& text) { return std::string("\xff\0\xfe", 3) + text; });
  expect_recovery_from([](const std::string& /*text*/) { return std::string(50000, '['); });
}

TEST_F(DiskCache, WronglyTypedOrUnknownContentCostsOnlyTuning) {
  expect_recovery_from([](const std::string& /*text*/) { return "[1, null]"; });
  expect_recovery_from(R"("plan":"fast")", R"("plan":7)");
  expect_recovery_from(R"("plan":"fast")", R"("plan":"withdrawn")");
  expect_recovery_from(R"("backend":"legacy")", R"("backend":"unheard of")");
  expect_recovery_from(R"("rejected":[[)", R"("rejected":[[3],[)");
}

TEST_F(DiskCache, AnotherDeviceTunesForItself) {
  start();
  const std::string first = std::exchange(lab.device_name, "Another device");
  lab.script = with_ways(kConv, {{"graph", {{"slow", 1}}}, {"legacy", {{"fast", 9}}}});
  EXPECT_TRUE(start("graph/slow"));
  lab.device_name = first;
  EXPECT_FALSE(start("legacy/fast"));
}

TEST_F(DiskCache, AnUnwritableFolderCostsTuningAndOneWarning) {
  folder.write("file", "text");
  std::vector<std::string> warnings;
  options.cache_directory = folder / "file/cache";
  options.log = [&](LogLevel level, const std::string& message) {
    if (level == LogLevel::kWarning) warnings.push_back(message);
  };
  EXPECT_TRUE(start());
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr(folder / "file/cache")));
  EXPECT_TRUE(start());
  EXPECT_EQ(folder.read("file"), "text");
}

TEST_F(DiskCache, TwoContextsMayFillItAtOnce) {
  std::thread other([&] { EXPECT_EQ(runner(plan_conv(lab.context(options)), kConv), "legacy/fast"); });
  EXPECT_EQ(runner(plan_conv(lab.context(options)), kConv), "legacy/fast");
  other.join();
  EXPECT_FALSE(start());
}

TEST_F(DiskCache, RacingWritersNeverShowAMixedRecord) {
  const auto write_and_read = [&](char letter) {
    const compat::PlanStore store(folder / "cache", "device");
    for (int round = 0; round < 100; ++round) {
      EXPECT_TRUE(store.save("key", {.backend = {letter}, .plan = std::string(20000, letter)}));
      const compat::Record record = store.load("key").value_or(compat::Record{.backend = "?"});
      EXPECT_TRUE(record.plan == std::string(20000, record.backend.at(0)));
    }
  };
  std::thread other(write_and_read, 'a');
  write_and_read('b');
  other.join();
  EXPECT_EQ(files().size(), 1U);
}

}  // namespace
}  // namespace twinfuse::test
