// The sweep's bookkeeping, with checks that pass, fail and die on cue.
#include "properties/sweep.hpp"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "io/scratch_folder.hpp"
#include "properties/random_spec.hpp"
#include "properties/sweep_log.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr BackendChoice kLegacy = BackendChoice::kLegacy, kGraph = BackendChoice::kGraph;

Result pass(const Task& /*task*/) { return {}; }
Result refuse(const Task& /*task*/) { return {Outcome::kRefused, "No."}; }

class SweepTest : public ::testing::Test {
 protected:
  bool sweep(const Check& check) {
    std::ostringstream out;
    const bool passed = run_sweep(options, check, out);
    printed = out.str();
    return passed;
  }

  std::ptrdiff_t lines() const { return std::ranges::count(folder.read("log"), '\n'); }

  // The first letter of each seed's outcome in the log, or a dot.
  std::string outcomes(BackendChoice backend) const {
    const SweepLog log(options.log);
    std::string letters;
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      const Result* result = log.find({seed, backend});
      letters += result == nullptr ? '.' : name_of(result->outcome).front();
    }
    return letters;
  }

  ScratchFolder folder;
  SweepOptions options{.count = 6, .backends = {kLegacy}, .jobs = 3, .log = folder / "log"};
  std::string printed;
};

TEST_F(SweepTest, RunsOnlyWhatTheLogLacks) {
  options.first = 2;
  options.count = 3;
  EXPECT_TRUE(sweep(pass));
  EXPECT_EQ(outcomes(kLegacy), "..ppp.");
  options.first = 0;
  options.count = 6;
  options.backends = {kLegacy, kGraph};
  EXPECT_FALSE(sweep(refuse));
  EXPECT_EQ(outcomes(kLegacy), "rrpppr");
  EXPECT_EQ(outcomes(kGraph), "rrrrrr");
  EXPECT_EQ(lines(), 12);
  EXPECT_THAT(printed, ContainsRegex("legacy +3 +0 +3 +0 +0\n +graph +0 +0 +6 +0 +0\n"));
}

TEST_F(SweepTest, AFailureStandsUntilItIsRetried) {
  const std::string detail = "y: error 1\n\"dx\": error 2";
  EXPECT_FALSE(sweep([&](const Task& task) {
    return task.seed == 4 ? Result{Outcome::kWrong, detail} : Result{};
  }));
  EXPECT_FALSE(sweep(pass));
  EXPECT_THAT(printed, HasSubstr("Seed 4 on legacy, wrong on noise data: " + random_spec(4) + "\n" + detail));
  options.retry_failed = true;
  EXPECT_TRUE(sweep(pass));
  EXPECT_EQ(outcomes(kLegacy), "pppppp");
  EXPECT_EQ(lines(), 7);
}

TEST_F(SweepTest, ReplacesAWorkerThatDiesOrLosesItsDevice) {
  options.jobs = 1;
  EXPECT_FALSE(sweep([broken = false](const Task& task) mutable {
    if (task.seed == 0) raise(SIGTERM);
    if (task.seed == 2) _exit(7);
    broken = broken || task.seed == 4;
    return broken ? Result{Outcome::kCrashed, "An illegal address."} : Result{};
  }));
  EXPECT_EQ(outcomes(kLegacy), "cpcpcp");
  EXPECT_THAT(printed, HasSubstr("died of signal 15"));
  EXPECT_THAT(printed, HasSubstr("exited with status 7"));
}

TEST_F(SweepTest, EndsAWorkerThatHangs) {
  options.count = 1;
  options.timeout = 0.01;
  EXPECT_FALSE(sweep([](const Task& /*task*/) -> Result {
    while (true) pause();
  }));
  EXPECT_THAT(printed, HasSubstr("no answer"));
}

TEST_F(SweepTest, ResumesAfterBeingKilled) {
  options.jobs = 1;
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    sweep([victim = getpid()](const Task& task) {
      if (task.seed == 3) kill(victim, SIGKILL);
      while (task.seed == 3) pause();
      return Result{};
    });
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_FALSE(sweep(refuse));
  EXPECT_EQ(outcomes(kLegacy), "ppprrr");
}

TEST_F(SweepTest, ResumesFromALogCutAtAnyByte) {
  options.jobs = 1;
  options.count = 2;
  sweep(pass);
  const std::string whole = folder.read("log");
  for (std::size_t bytes = 0; bytes < whole.size(); ++bytes) {
    folder.write("log", whole.substr(0, bytes));
    ASSERT_TRUE(sweep(pass));
    ASSERT_EQ(folder.read("log"), whole) << bytes;
  }
}

TEST_F(SweepTest, ALineForAnotherSpecDoesNotCount) {
  folder.write("log", R"({"seed":0,"backend":"legacy","outcome":"passed","spec":"older"})"
                      "\n");
  sweep(refuse);
  EXPECT_EQ(outcomes(kLegacy), "rrrrrr");
}

TEST_F(SweepTest, HandsOutNothingOnceTimeIsUp) {
  options.seconds = 0;
  EXPECT_TRUE(sweep(refuse));
  EXPECT_EQ(lines(), 0);
  EXPECT_THAT(printed, HasSubstr("Time ran out with 6 left"));
}

TEST_F(SweepTest, AMissingBackendIsNotLoggedAgainstSeeds) {
  const Check missing = [](const Task& /*task*/) -> Result { throw std::runtime_error("No GPU."); };
  EXPECT_THAT([&] { sweep(missing); }, ThrowsMessage<Error>(HasSubstr("No GPU.")));
  EXPECT_EQ(lines(), 0);
}

TEST_F(SweepTest, LeavesAFileThatIsNoLogAlone) {
  for (const char* content : {"notes", "notes\n", "{}\n"}) {
    folder.write("log", content);
    EXPECT_THAT([&] { sweep(pass); }, ThrowsMessage<Error>(HasSubstr("Line 1")));
    EXPECT_EQ(folder.read("log"), content);
  }
}

}  // namespace
}  // namespace twinfuse::test
