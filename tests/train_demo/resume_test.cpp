// Checkpoints, signals and --resume.
#include <csignal>
#include <random>
#include <thread>

#include "program.hpp"
#include "support/gpu.hpp"
#include "train_demo/saving/saved_model.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

class Resume : public Program {
 protected:
  std::vector<std::string> files(const std::string& name) const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(runs.path() / name))
      names.push_back(entry.path().filename());
    return names;
  }

  void expect_same_files(const std::string& a, const std::string& b) const {
    EXPECT_EQ(distance(checkpoint(a), checkpoint(b)), 0);
    for (const char* file : {"/checkpoint.safetensors", "/model.safetensors"})
      EXPECT_TRUE(runs.read(a + file) == runs.read(b + file)) << file;
  }

  // Three kills of four come within a few steps of training and saving, and the fourth during the start.
  void expect_to_survive_kills(const Arguments& more, int kills) const {
    const Arguments flags =
        Arguments{"--deterministic", "--augment", "--save-every=2", "--log-every=1", "--resume"} + more;
    const Outcome whole = train(flags + Arguments{out("whole")});
    ASSERT_EQ(whole.status, 0) << whole.err;

    std::mt19937 random(kills);  // NOLINT(cert-msc51-cpp)
    for (int kill = 0; kill < kills; ++kill) {
      const std::int64_t step = logged_step("killed") + 1 + static_cast<std::int64_t>(random() % 6);
      Process process(command(flags + Arguments{out("killed")}));
      if (kill % 4 != 0) {
        ASSERT_TRUE(process.wait_until([&] { return logged_step("killed") >= step; })) << process.wait().err;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 10'000));
      process.send(SIGKILL);
      ASSERT_EQ(process.wait().status, -1) << "The run ended before kill " << kill;
    }
    const Outcome last = train(flags + Arguments{out("killed")});
    ASSERT_EQ(last.status, 0) << last.err;
    EXPECT_GT(last.json()["resumed_from"].get<int>(), kills / 2);
    expect_same_files("whole", "killed");
    EXPECT_THAT(files("killed"), UnorderedElementsAre("checkpoint.safetensors", "model.safetensors",
                                                      "metrics.jsonl", "metrics.svg"));
    const std::vector<Json> wanted = metrics("whole"), got = metrics("killed");
    ASSERT_EQ(got.size(), wanted.size());
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_EQ(got[i]["step"], i + 1);
      EXPECT_NEAR(got[i]["loss"].get<double>(), wanted[i]["loss"].get<double>(), 1e-9);
    }
  }
};

TEST_F(Resume, EndsBitForBitAlikeAfterTwentyKills) {
  expect_to_survive_kills({"--epochs=6", "--batch=4", "--lr=0.02"}, 20);
}

TEST_F(Resume, OnTheGpuEndsBitForBitAlikeAfterTwentyKills) {
  TWINFUSE_NEED_GPU();
  expect_to_survive_kills({"--epochs=40", "--backend=auto"}, 20);
}

TEST_F(Resume, TakesOverTheFlagsAndTheLossScaleOnStreamedImages) {
  const TemporaryFolder images;
  images.write_pngs("", patterns(90, 1));
  const Arguments flags{"--data",    images.path(), "--dtype=f16", "--epochs=2",     "--batch=4",
                        "--augment", "--lr=0.07",   "--seed=5",    "--deterministic"};
  ASSERT_EQ(train(flags + Arguments{out("whole"), "--max-steps=1"}).status, 0);
  twinfuse::TensorFile start = checkpoint("whole");
  Json progress = Json::parse(start.metadata["twinfuse.progress"]);
  progress["loss_scale"] = 1 << 24;  // It has to overflow, and be halved for some steps.
  start.metadata["twinfuse.progress"] = progress.dump();
  start.metadata.erase("twinfuse.checksum");
  twinfuse::write_tensor_file(runs.path() / "whole/checkpoint.safetensors", start);
  fs::copy(runs.path() / "whole", runs.path() / "cut");

  const Outcome whole = train(flags + Arguments{out("whole"), "--resume", "--workers=1"});
  ASSERT_EQ(whole.status, 0) << whole.err;
  EXPECT_GT(whole.json()["skipped_steps"].get<int>(), 3);
  ASSERT_EQ(run({out("cut"), "--resume", "--max-steps=15", "--workers=3"}).status, 0);
  const Outcome rest = run({out("cut"), "--resume", "--json"});
  ASSERT_EQ(rest.status, 0) << rest.err;
  EXPECT_EQ(rest.json()["resumed_from"], 15);
  expect_same_files("whole", "cut");
}

TEST_F(Resume, TakesOverTheReplayFolderAndKeepsPathsOutOfTheModel) {
  const fs::path replays = runs.path() / "replays";
  ASSERT_EQ(train({out("run"), "--check-every=1", "--replay-dir", replays, "--max-steps=1"}).status, 0);
  for (const fs::path& path : {replays, folder.path()}) {
    EXPECT_TRUE(runs.read("run/checkpoint.safetensors").find(path) != std::string::npos) << path;
    EXPECT_TRUE(runs.read("run/model.safetensors").find(path) == std::string::npos) << path;
  }
  EXPECT_EQ(run({out("run"), "--resume", "--plant-fault=border-row:conv1"}).status, 1);
  EXPECT_TRUE(fs::exists(replays) && !fs::is_empty(replays));
}

TEST_F(Resume, ASignalSavesAndStops) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) {
    const std::string name = std::to_string(signal);
    Process process(Arguments{"env", "--default-signal"} +
                    command({out(name), "--epochs=100000", "--log-every=1"}));
    ASSERT_TRUE(process.wait_until([&] { return logged_step(name) >= 2; }));
    process.send(signal);
    const Outcome stopped = process.wait();
    ASSERT_EQ(stopped.status, 3) << stopped.err;
    EXPECT_THAT(stopped.err, HasSubstr("Add --resume to go on."));
    EXPECT_EQ(stopped.json()["interrupted"], true);
    const int step = stopped.json()["steps"];
    const Outcome more = train({out(name), "--resume", "--max-steps", std::to_string(step + 1)});
    EXPECT_EQ(more.json()["resumed_from"], step);
    EXPECT_EQ(more.json()["steps"], step + 1);
  }
}

TEST_F(Resume, StopsOnASignalThatItsLauncherBlocked) {
  Process process(Arguments{"env", "--block-signal=USR1"} +
                  command({out("run"), "--epochs=100000", "--log-every=1"}));
  ASSERT_TRUE(process.wait_until([&] { return logged_step("run") > 0; }));
  process.send(SIGUSR1);
  const std::int64_t too_late = logged_step("run") + 100;
  ASSERT_FALSE(process.wait_until([&] { return logged_step("run") > too_late; }));
  EXPECT_EQ(process.wait().status, 3);
}

TEST_F(Resume, OutlivesNohupsHangupAndAClosedPipe) {
  Process process(Arguments{"nohup"} + command({out("run"), "--epochs=100000", "--log-every=1"}));
  for (const int signal : {SIGHUP, SIGPIPE, SIGTERM}) {
    const std::int64_t step = logged_step("run") + 3;
    ASSERT_TRUE(process.wait_until([&] { return logged_step("run") >= step; }));
    process.send(signal);
  }
  EXPECT_EQ(process.wait().status, 3);
}

TEST_F(Resume, KnowsTheFlagsOfARunKilledInItsFirstEpoch) {
  folder.write_dataset(patterns(20'000, 1), patterns(50, 2));
  Process process(command({out("run"), "--batch=2", "--lr=0.001", "--log-every=1"}));
  ASSERT_TRUE(process.wait_until([&] { return logged_step("run") > 0; }));
  process.send(SIGKILL);
  process.wait();
  const Json resumed = run({out("run"), "--resume", "--max-steps=1", "--json"}).json();
  EXPECT_EQ(resumed["resumed_from"], 0);
  EXPECT_EQ(resumed["batch"], 2);
}

TEST_F(Resume, ASignalCutsTheTestShort) {
  folder.write_dataset(patterns(200, 1), patterns(50'000, 2));
  Process process(command({out("run"), "--batch=2", "--lr=0.001", "--max-steps=2", "--log-every=1"}));
  ASSERT_TRUE(process.wait_until([&] { return logged_step("run") > 0; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  process.send(SIGTERM);
  const Outcome stopped = process.wait();
  EXPECT_EQ(stopped.status, 3);
  EXPECT_EQ(stopped.json()["test_accuracy"], nullptr);
  EXPECT_EQ(Json::parse(checkpoint("run").metadata.at("twinfuse.progress"))["step"], stopped.json()["steps"]);
}

TEST_F(Resume, AFailedWriteLeavesTheLastCheckpointWhole) {
  ASSERT_EQ(train({out("run"), "--max-steps=3"}).status, 0);
  const std::string before = runs.read("run/checkpoint.safetensors");
  const Outcome full =
      Process(Arguments{"prlimit", "--fsize=100000"} + command({out("run"), "--resume"})).wait();
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(full.err, AllOf(HasSubstr("Cannot write"), HasSubstr("checkpoint.safetensors")));
  EXPECT_TRUE(runs.read("run/checkpoint.safetensors") == before);
  EXPECT_EQ(files("run").size(), 4);
  EXPECT_EQ(train({out("run"), "--resume"}).json()["resumed_from"], 3);
}

TEST_F(Resume, OverwriteRemovesNothingUntilItHasWritten) {
  ASSERT_EQ(train({out("run"), "--max-steps=3"}).status, 0);
  std::map<std::string, std::string> before;
  for (const std::string& name : files("run")) before[name] = runs.read("run/" + name);
  ASSERT_EQ(before.size(), 4);
  EXPECT_EQ(
      Process(Arguments{"prlimit", "--fsize=100000"} + command({out("run"), "--overwrite"})).wait().status,
      1);
  for (const auto& [name, contents] : before) EXPECT_TRUE(runs.read("run/" + name) == contents) << name;
}

// The loss explodes first, then the running variances overflow, and only then the loss.
TEST_F(Resume, NeverSavesADivergedStateAndGoesOnAtALowerRate) {
  for (const Arguments& flags : {Arguments{"--lr=30"}, Arguments{"--lr=3000", "--save-every=1"}}) {
    SCOPED_TRACE(flags[0]);
    const std::string name = flags[0].substr(5);
    ASSERT_EQ(train({out(name)}).status, 0);
    const std::string model = runs.read(name + "/model.safetensors");
    const Outcome diverged = train(Arguments{out(name), "--resume", "--epochs=30"} + flags);
    EXPECT_EQ(diverged.status, 1);
    EXPECT_THAT(diverged.err, HasSubstr("Training diverged"));
    EXPECT_EQ(first_non_finite(checkpoint(name).tensors), "");
    EXPECT_TRUE(runs.read(name + "/model.safetensors") == model);
    if (flags.size() == 1) {  // It was saved after a test.
      EXPECT_LT(train({out(name), "--evaluate"}).json()["test_loss"].get<double>(), 1000);
    }

    const Outcome slower = train({out(name), "--resume", "--lr=0.05"});
    ASSERT_EQ(slower.status, 0) << slower.err;
    EXPECT_GT(slower.json()["test_accuracy"].get<double>(), 0.9);
  }
}

// Release 0.1 wrote such files.
TEST_F(Resume, NamesACheckpointThatHadDiverged) {
  ASSERT_EQ(train({out("run"), "--max-steps=1"}).status, 0);
  twinfuse::TensorFile file = checkpoint("run");
  file.metadata.erase("twinfuse.checksum");
  file.tensors["bn1.running_var"] =
      twinfuse::HostTensor::from_values(std::vector(16, HUGE_VAL), {16}, twinfuse::DType::kF32);
  twinfuse::write_tensor_file(runs.path() / "run/checkpoint.safetensors", file);
  const Outcome outcome = train({out("run"), "--resume"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("bn1.running_var is not finite"));
}

TEST_F(Resume, AnExplodedLossAtTheEndIsNoModel) {
  const Outcome outcome = train({out("run"), "--lr=3000", "--max-steps=3"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("Training diverged: the loss has exploded"));
  EXPECT_FALSE(fs::exists(runs.path() / "run/model.safetensors"));
}

TEST_F(Resume, RefusesADamagedCheckpointAndKeepsTheModel) {
  ASSERT_EQ(train({out("run"), "--max-steps=3"}).status, 0);
  const std::string whole = runs.read("run/checkpoint.safetensors"),
                    model = runs.read("run/model.safetensors");
  std::string zeroed = whole, flipped = whole, renumbered = whole;
  std::fill(zeroed.begin() + std::ssize(whole) / 2, zeroed.end(), '\0');
  flipped[whole.size() / 2] ^= 1;
  renumbered.at(whole.find("\\\"step\\\":3") + 9) = '2';
  for (const std::string& damaged : {zeroed, flipped, renumbered}) {
    runs.write("run/checkpoint.safetensors", damaged);
    for (const char* action : {"--resume", "--evaluate"}) {
      const Outcome outcome = train({out("run"), action});
      EXPECT_EQ(outcome.status, 2);
      EXPECT_THAT(outcome.err, AllOf(HasSubstr("checkpoint.safetensors"), HasSubstr("is damaged")));
    }
    EXPECT_TRUE(runs.read("run/model.safetensors") == model);
  }
}

TEST_F(Resume, StartsARunWhoseFirstCheckpointCouldNotBeWritten) {
  const Arguments flags{out("run"), "--resume", "--max-steps=1"};
  ASSERT_EQ(Process(Arguments{"prlimit", "--fsize=100000"} + command(flags)).wait().status, 1);
  const Outcome again = train(flags);
  EXPECT_EQ(again.status, 0) << again.err;
}

TEST_F(Resume, NeverLosesARunUnasked) {
  ASSERT_EQ(train({out("run"), "--max-steps=3"}).status, 0);
  runs.write("run/notes.txt", "mine");
  const std::string before = runs.read("run/checkpoint.safetensors");
  const TemporaryFolder other;
  other.write_dataset(patterns(200, 3), patterns(50, 2));
  const std::vector<std::pair<Arguments, std::string>> refused{
      {{}, "already holds a run"},
      {{"--overwrite", "--data=/no/such/folder"}, "no data folder"},
      {{"--overwrite", "--init", runs.path() / "run"}, "which it starts from"},
      {{"--resume", "--batch=8"}, "takes 16 images a step"},
      {{"--resume", "--seed=1"}, "--seed 0"},
      {{"--resume", "--model=resnet18"}, "is a resnet8"},
      {{"--resume", "--data", other.path()}, "is not what the run"}};
  for (const auto& [flags, cause] : refused) {
    const Outcome outcome = train(Arguments{out("run")} + flags);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_TRUE(runs.read("run/checkpoint.safetensors") == before) << cause;
  }
  fs::remove(runs.path() / "run/checkpoint.safetensors");
  EXPECT_THAT(train({out("run"), "--resume"}).err, HasSubstr("a model but no checkpoint"));
  for (const char* moved_away : {"run/model.safetensors", "run/metrics.svg"}) {
    fs::remove(runs.path() / moved_away);
    EXPECT_THAT(train({out("run"), "--resume"}).err, HasSubstr("metrics but no checkpoint"));
    EXPECT_EQ(logged_step("run"), 3);
  }
  EXPECT_EQ(train({out("run"), "--overwrite", "--max-steps=1"}).status, 0);
  EXPECT_EQ(logged_step("run"), 1);
  EXPECT_EQ(runs.read("run/notes.txt"), "mine");
  EXPECT_EQ(train({out("new"), "--data=/no/such/folder"}).status, 2);
  EXPECT_FALSE(fs::exists(runs.path() / "new"));
}

TEST_F(Resume, StartsARunThatWasKilledBeforeItsFirstCheckpoint) {
  fs::create_directory(runs.path() / "run");
  runs.write("run/metrics.jsonl", "");
  EXPECT_EQ(train({out("run"), "--resume", "--max-steps=1"}).status, 0);
}

TEST_F(Resume, TwoRunsCannotShareAFolder) {
  const Process first(command({out("run"), "--epochs=100000"}));
  ASSERT_TRUE(first.wait_until([&] { return logged_step("run") > 0; }));
  const Outcome second = train({out("run"), "--resume"});
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(second.err, HasSubstr("Another run is writing"));
}

TEST_F(Resume, AFinishedRunStaysAsItIsUntilItIsExtended) {
  const Outcome first = train({out("run")});
  const std::string before = runs.read("run/checkpoint.safetensors");
  EXPECT_EQ(train({out("run"), "--resume"}).json()["test_accuracy"], first.json()["test_accuracy"]);
  EXPECT_TRUE(runs.read("run/checkpoint.safetensors") == before);
  const Outcome longer = train({out("run"), "--resume", "--epochs=2", "--dtype=f16"});
  EXPECT_THAT(longer.err, AllOf(HasSubstr("--epochs changes from 1 to 2"),
                                HasSubstr("--dtype changes from its default to f16")));
  EXPECT_EQ(longer.json()["steps"], 24);
  EXPECT_GT(metrics("run").back()["loss_scale"].get<double>(), 1);
  EXPECT_THAT(train({out("run"), "--resume", "--epochs=1"}).err, HasSubstr("ends at step 12, but"));
}

TEST_F(Resume, NamesTheFlagThatLeavesNoSteps) {
  ASSERT_EQ(train({out("run"), "--max-steps=3"}).status, 0);
  EXPECT_THAT(train({out("run"), "--resume", "--max-steps=2"}).err, HasSubstr("More --max-steps"));
  ASSERT_EQ(train({out("run"), "--resume"}).status, 0);
  EXPECT_THAT(train({out("run"), "--resume", "--max-steps=2"}).err, HasSubstr("More --epochs"));
}

TEST_F(Resume, RefusesADamagedOrLaterCheckpoint) {
  ASSERT_EQ(train({out("run"), "--max-steps=1"}).status, 0);
  const twinfuse::TensorFile good = checkpoint("run");
  const auto expect_refused = [&](const std::string& cause, const auto& damage) {
    twinfuse::TensorFile file = good;
    damage(file);
    twinfuse::write_tensor_file(runs.path() / "run/checkpoint.safetensors", file);
    const Outcome outcome = train({out("run"), "--resume"});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("checkpoint.safetensors"), HasSubstr(cause)));
  };
  expect_refused("checkpoint format 2",
                 [](auto& file) { file.metadata["twinfuse.checkpoint_version"] = "2"; });
  expect_refused("optimizer.momentum.fc.bias",
                 [](auto& file) { file.tensors.erase("optimizer.momentum.fc.bias"); });
  expect_refused("damaged", [](auto& file) { file.metadata["twinfuse.progress"] = "{"; });
  expect_refused("class names", [](auto& file) { file.metadata["twinfuse.classes"] = "[]"; });
  expect_refused("step is not", [](auto& file) {
    Json progress = Json::parse(file.metadata["twinfuse.progress"]);
    progress["step"] = -1;
    file.metadata["twinfuse.progress"] = progress.dump();
  });
}

// The fixture is this class's data after 18 of 36 steps. It must never be written again.
TEST_F(Resume, OpensFormatVersion1) {
  fs::create_directory(runs.path() / "old");
  fs::copy(beside_tests("checkpoint_format_1.safetensors"), runs.path() / "old/checkpoint.safetensors");
  EXPECT_EQ(checkpoint("old").metadata.at("twinfuse.checkpoint_version"), "1");
  EXPECT_EQ(train({out("old"), "--evaluate"}).json()["test_accuracy"], 1.0);
  const Outcome next = train({out("old"), "--resume", "--max-steps=20"});
  ASSERT_EQ(next.status, 0) << next.err;
  EXPECT_EQ(next.json()["resumed_from"], 18);
  // It depends on the weights, momentum, schedule, order of images and augmentation.
  EXPECT_NEAR(next.json()["loss"].get<double>(), 0.002695845, 2e-6);
}

TEST_F(Resume, OnTheGpuGoesOnUnderAnotherBackend) {
  TWINFUSE_NEED_GPU();
  ASSERT_EQ(train({out("run"), "--backend=legacy", "--no-tune", "--epochs=4", "--max-steps=18"}).status, 0);
  fs::copy(runs.path() / "run", runs.path() / "same");
  const Outcome same = train({out("same"), "--resume", "--backend=legacy", "--max-steps=19"});
  const Outcome graph = train({out("run"), "--resume", "--backend=graph", "--max-steps=19"});
  ASSERT_EQ(graph.status, 0) << graph.err;
  EXPECT_EQ(graph.json()["backend"], "graph");
  EXPECT_NEAR(graph.json()["loss"].get<double>(), same.json()["loss"].get<double>(), 2e-3);
  const Outcome cpu = train({out("run"), "--resume"});
  EXPECT_EQ(cpu.json()["resumed_from"], 19);
  EXPECT_GT(cpu.json()["test_accuracy"].get<double>(), 0.9);
}

}  // namespace
}  // namespace train
