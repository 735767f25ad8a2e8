// Runs twinfuse-train as a user does.
#include "program.hpp"

#include "support/gpu.hpp"

namespace train {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

TEST_F(Program, LearnsAndChecksItself) {
  const Outcome outcome = train({"--epochs=4", "--augment", "--check-every=24"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json json = outcome.json();
  EXPECT_EQ(json["backend"], "reference");
  EXPECT_EQ(json["dtype"], "f32");
  EXPECT_EQ(json["steps"], 48);
  EXPECT_LT(json["loss"].get<double>(), 0.3);
  EXPECT_GT(json["test_accuracy"].get<double>(), 0.9);
  EXPECT_GT(json["images_per_second"].get<double>(), 0);
  EXPECT_GT(json["checks"].get<int>(), 0);
  EXPECT_EQ(json["checks"], json["check"]["comparisons"]);
  EXPECT_EQ(json["mismatches"], 0);
  EXPECT_EQ(json["checked_steps"], 2);
  EXPECT_EQ(json["replayed_steps"], 0);
  EXPECT_EQ(json["skipped_steps"], 0);
  EXPECT_EQ(json["error"], nullptr);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr(json["device"].get<std::string>()), HasSubstr("Epoch 4/4: mean loss"),
                    HasSubstr("f32 with the f64 oracle"), Not(HasSubstr("\r"))));
}

TEST_F(Program, LearnsIn16BitTypes) {
  for (const char* dtype : {"f16", "bf16"}) {
    const Outcome outcome = train({"--epochs=4", "--dtype", dtype});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_GT(outcome.json()["test_accuracy"].get<double>(), 0.9) << dtype;
  }
}

TEST_F(Program, RepeatsARunExactlyForTheSameSeed) {
  const auto loss = [&](const char* seed, const char* more) {
    return train({"--deterministic", "--epochs=2", "--max-steps=14", seed, more})
        .json()["loss"]
        .get<double>();
  };
  const double first = loss("--seed=1", "--augment");
  EXPECT_EQ(loss("--seed=1", "--augment"), first);
  EXPECT_NE(loss("--seed=2", "--augment"), first);
  EXPECT_NE(loss("--seed=1", "--no-tune"), first);
}

TEST_F(Program, StopsAtMaxStepsAndStillTests) {
  const Outcome outcome =
      run({"--data", folder.path(), "--backend=reference", "--max-steps=3", "--batch=8", "--explain"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("Test accuracy"), HasSubstr("after 3 steps")));
  EXPECT_THAT(outcome.err, HasSubstr("layer3.0.conv2"));
}

void expect_caught(const Outcome& outcome, const std::string& layer) {
  ASSERT_EQ(outcome.status, 1) << outcome.err;
  const Json json = outcome.json();
  ASSERT_GT(json["mismatches"].get<int>(), 0) << outcome.err;
  const Json& first = json["check"]["first_mismatches"][0];
  EXPECT_THAT(first["layer"].get<std::string>(), testing::StartsWith(layer));
  EXPECT_NE(first["op"], "");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr(layer), HasSubstr(first["op"].get<std::string>())));
}

TEST_F(Program, StopsOnAPlantedBorderRow) {
  const Outcome outcome = train({"--plant-fault=border-row:layer2.0.conv1"});
  expect_caught(outcome, "layer2.0.conv1");
  EXPECT_EQ(outcome.json()["steps"], 0);
  EXPECT_EQ(outcome.json()["test_accuracy"], nullptr);
  EXPECT_THAT(outcome.json()["error"].get<std::string>(), HasSubstr("layer2.0.conv1"));
}

TEST_F(Program, StopsOnAPlantedBiasedVariance) {
  const Outcome outcome = train({"--plant-fault=biased-variance:layer3.0.bn2"});
  expect_caught(outcome, "layer3.0.bn2");
  EXPECT_THAT(outcome.err, HasSubstr("running_var"));
}

TEST_F(Program, AMismatchLeavesAFileThatCheckReplays) {
  // The stem has parameter names of its own, and the block's input comes from other layers.
  for (const std::string layer : {"conv1", "layer2.0.conv1"}) {
    const std::filesystem::path replays = folder.path() / "new folder" / layer;
    const Outcome outcome = train({"--plant-fault=border-row:" + layer, "--replay-dir", replays});
    expect_caught(outcome, layer);
    ASSERT_TRUE(std::filesystem::is_directory(replays)) << outcome.err;
    const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(replays), {});
    ASSERT_EQ(files.size(), 1);
    EXPECT_THAT(outcome.err, HasSubstr(files[0].string()));

    const Outcome replay = run({"check", files[0], "--backends=reference"}, "twinfuse");
    EXPECT_EQ(replay.status, 0) << replay.out << replay.err;
    EXPECT_THAT(replay.out, AllOf(HasSubstr(" n=16 "), HasSubstr("Mismatch in layer " + layer)));
    // The fault was in the run, not in the data, so it shows again only where it is planted again.
    const Outcome faulty =
        run({"check", files[0], "--backends=reference", "--plant-fault=border-row", "--json"}, "twinfuse");
    ASSERT_EQ(faulty.status, 1) << faulty.err;
    const Json live = outcome.json()["check"]["first_mismatches"][0],
               replayed = faulty.json()["backends"][0]["ops"]["first_mismatches"][0];
    EXPECT_EQ(replayed["index"], live["index"]);
    EXPECT_NEAR(replayed["other_value"].get<double>(), live["other_value"].get<double>(), 1e-5);
  }
}

TEST_F(Program, CatchesUnroundedStatisticsAndAWrongWiring) {
  expect_caught(train({"--plant-fault=unrounded-statistics:layer1", "--dtype=bf16"}), "layer1.0.conv1");
  expect_caught(train({"--plant-fault=wrong-wiring:layer2.0.bn1"}), "layer2.0");
}

// With MPI or without it.
TEST_F(Program, RefusesToTrainAloneUnderALauncherThatStartedSeveral) {
  for (const std::string variable : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    const auto launched = [&](const char* count) {
      return Process(Arguments{"env", "ASAN_OPTIONS=detect_leaks=0", "OMPI_MCA_btl=self",
                               "OMPI_MCA_ess_singleton_isolated=1", variable + count} +
                     command({"--max-steps=1"}))
          .wait();
    };
    const Outcome several = launched("=4");
    EXPECT_EQ(several.status, 2);
    EXPECT_THAT(several.err, HasSubstr("unset " + variable));
    EXPECT_EQ(launched("=1").status, 0);
  }
  // With all of these, Open MPI would abort as it starts.
  const Outcome srun = Process(Arguments{"env", "SLURM_STEP_NUM_TASKS=2", "SLURM_JOBID=5", "SLURM_STEP_ID=0",
                                         "SLURM_NODELIST=localhost", "SLURM_PROCID=0"} +
                               command({}))
                           .wait();
  EXPECT_EQ(srun.status, 2);
  EXPECT_THAT(srun.err, HasSubstr("unset SLURM_STEP_NUM_TASKS"));
}

TEST_F(Program, RefusesARecipeThatMakesNoSense) {
  for (const std::string flag : {"--schedule=linear", "--warmup-epochs=1", "--warmup-epochs=-1",
                                 "--weight-decay=nan", "--label-smoothing=1"}) {
    const Outcome outcome = train({flag});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(flag.substr(0, flag.find('='))));
  }
}

TEST_F(Program, GoesOnAfterALoggedMismatchButStillFails) {
  const Outcome outcome = train({"--plant-fault=border-row:conv1", "--on-mismatch=log", "--check-every=6"});
  expect_caught(outcome, "conv1");
  EXPECT_EQ(outcome.json()["steps"], 12);
  EXPECT_EQ(outcome.json()["mismatches"], 2);
}

TEST_F(Program, GoesOnWithoutABannedPlanButStillFails) {
  const Outcome outcome = train({"--plant-fault=border-row:conv1", "--on-mismatch=ban", "--check-every=12"});
  expect_caught(outcome, "conv1");
  EXPECT_EQ(outcome.json()["steps"], 12) << outcome.err;
  EXPECT_EQ(outcome.json()["mismatches"], 1);
}

TEST_F(Program, StopsWhenEveryPlanIsBanned) {
  // The fault stays with the layer, so each check bans the plan that took over.
  const Outcome outcome = train({"--plant-fault=border-row:conv1", "--on-mismatch=ban", "--check-every=1"});
  expect_caught(outcome, "conv1");
  EXPECT_LT(outcome.json()["steps"].get<int>(), 12);
  EXPECT_THAT(outcome.json()["error"].get<std::string>(), HasSubstr("banned"));
}

TEST_F(Program, FailsWhenTrainingDiverges) {
  const Outcome outcome = train({"--lr=1000000", "--epochs=4"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("diverged"));
  EXPECT_THAT(outcome.json()["error"].get<std::string>(), HasSubstr("diverged"));
}

TEST_F(Program, ExitsWith2OnBadInput) {
  const auto expect_refused = [&](const std::string& flag, const std::string& cause) {
    const Outcome outcome = train({flag});
    EXPECT_EQ(outcome.status, 2) << flag;
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  };
  expect_refused("--epochs=-1", "--epochs");
  expect_refused("--batch=201", "more than the 200 training images");
  expect_refused("--plant-fault=border-row:layer9", "layer9");
  folder.write(kTestLabels, "");
  expect_refused("--augment", kTestLabels);
}

TEST_F(Program, PrintsHelpAndVersion) {
  const Outcome help = run({"--help"});
  EXPECT_EQ(help.status, 0);
  EXPECT_THAT(help.out, AllOf(HasSubstr("--plant-fault"), HasSubstr("resnet18: --epochs 15")));
  const Outcome version = run({"--version"});
  EXPECT_EQ(version.status, 0);
  EXPECT_EQ(version.out, "twinfuse-train " + std::string(twinfuse::version()) + "\n");
}

Json benchmark(const std::string& backend) {
  // Large enough for the 7x7 stem and the max pool.
  const Outcome outcome = run({"--benchmark", "--backend", backend, "--image-size=65", "--classes=5",
                               "--batch=2", "--no-tune", "--json"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  Json json = outcome.json();
  EXPECT_DOUBLE_EQ(json["images_per_second"].get<double>(), 2000 / json["ms_per_step"].get<double>());
  EXPECT_GT(json["startup_seconds"].get<double>(), 0);
  EXPECT_GT(json["loss"].get<double>(), 0);
  EXPECT_GE(json["steps"].get<int>(), 5);
  // Weights, momentum and gradients alone take 12 bytes a parameter.
  EXPECT_GT(json["peak_bytes"].get<int>(), 12 * 77'000);
  return json;
}

TEST_F(Program, Benchmarks) { EXPECT_EQ(benchmark("reference")["skipped_steps"], 0); }

TEST_F(Program, BenchmarksCheckedStepsInTheirProportion) {
  for (const int period : {1, 7}) {
    const Outcome outcome = run({"--benchmark", "--backend=reference", "--image-size=4", "--classes=5",
                                 "--batch=4", "--json", "--check-every", std::to_string(period)});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const Json json = outcome.json();
    EXPECT_GE(json["checked_steps"].get<int>(), 3);
    EXPECT_EQ(json["steps"], period * json["checked_steps"].get<int>());
    EXPECT_GE(json["ms_per_step"].get<double>(), json["ms_per_checked_step"].get<double>() / period);
    EXPECT_GT(json["first_check_seconds"].get<double>(), 0);
    EXPECT_GT(json["checks"].get<int>(), 0);
    EXPECT_EQ(json["mismatches"], 0);
  }
}

TEST_F(Program, ProfilesAfterTrainingOrABenchmark) {
  const Outcome trained = train({"--max-steps=2", "--profile"});
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_THAT(trained.err, HasSubstr("layer3.0.conv2: weight_grad"));
  EXPECT_GT(trained.json()["profile"]["microseconds"].get<double>(), 0);

  const Outcome timed =
      run({"--benchmark", "--image-size=8", "--classes=5", "--batch=2", "--no-tune", "--profile", "--json"});
  ASSERT_EQ(timed.status, 0) << timed.err;
  EXPECT_THAT(timed.err, HasSubstr("outside the plan"));
  const Json json = timed.json();
  EXPECT_NEAR(json["ms_outside_plan"].get<double>() + json["profile"]["microseconds"].get<double>() / 1000,
              json["ms_per_step"].get<double>(), 1e-6);
}

using GpuProgram = Program;

TEST_F(GpuProgram, LearnsWithEveryUncheckedStepReplayed) {
  TWINFUSE_NEED_GPU();
  const Outcome outcome =
      train({"--backend=auto", "--no-tune", "--epochs=4", "--augment", "--check-every=24"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json json = outcome.json();
  EXPECT_EQ(json["dtype"], "f16");
  EXPECT_GT(json["test_accuracy"].get<double>(), 0.9);
  EXPECT_EQ(json["checked_steps"], 2);
  EXPECT_EQ(json["replayed_steps"], 46);
}

TEST_F(GpuProgram, CapturesAgainAfterABan) {
  TWINFUSE_NEED_GPU();
  const Outcome outcome = train({"--backend=auto", "--no-tune", "--plant-fault=border-row:layer2.0.conv1",
                                 "--on-mismatch=ban", "--check-every=6"});
  expect_caught(outcome, "layer2.0.conv1");
  EXPECT_EQ(outcome.json()["steps"], 12) << outcome.err;
  EXPECT_GE(outcome.json()["replayed_steps"].get<int>(), 8);
}

TEST_F(GpuProgram, BenchmarksReplayedSteps) {
  TWINFUSE_NEED_GPU();
  const Json json = benchmark("auto");
  EXPECT_EQ(json["replayed_steps"], json["steps"]);
}

}  // namespace
}  // namespace train
