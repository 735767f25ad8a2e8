// Jobs of several ranks under Open MPI's mpirun.
#include <csignal>

#include "program.hpp"
#include "support/gpu.hpp"

namespace train {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class TwoRanks : public Program {
 protected:
  // Each rank leaves its process's number in a file. NCCL shares a GPU only between ranks of different hosts.
  Arguments job(const Arguments& flags, const Arguments& second_alone = {}) const {
    Arguments words{"env",
                    "ASAN_OPTIONS=detect_leaks=0",
                    "NCCL_SOCKET_IFNAME=lo",
                    "NCCL_IB_DISABLE=1",
                    "mpirun",
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "--bind-to",
                    "none",
                    "--mca",
                    "pml",
                    "ob1",
                    "--mca",
                    "btl",
                    "self,vader",
                    "--mca",
                    "oob_tcp_if_include",
                    "lo"};
    for (const std::string rank : {"0", "1"}) {
      words = words + Arguments{"-n",
                                "1",
                                "env",
                                "NCCL_HOSTID=" + rank,
                                "sh",
                                "-c",
                                R"(echo $$ >"$0"; exec "$@")",
                                runs.path() / rank} +
              command(Arguments{"--batch=8"} + flags) + (rank == "0" ? Arguments{":"} : second_alone);
    }
    return words;
  }

  Outcome train_on_two(const Arguments& flags, const Arguments& second_alone = {}) const {
    return Process(job(flags, second_alone)).wait();
  }

  // How far two ranks at batch 8 end from one at batch 16.
  double distance_from_one_rank(const Arguments& more, const Arguments& for_two,
                                const std::string& part = "") const {
    const Arguments flags = Arguments{"--augment", "--overwrite", "--max-steps=3", "--lr=0.01"} + more;
    const Outcome one = train(flags + Arguments{out("one")}),
                  two = train_on_two(flags + for_two + Arguments{out("two")});
    EXPECT_EQ(two.status, 0) << two.err;
    EXPECT_EQ(two.json()["ranks"], 2);
    const double found = distance(checkpoint("one"), checkpoint("two"), part);
    std::cout << "The distance is " << found << ".\n";
    return found;
  }

  Outcome after_signal_to_rank_1(int signal, const Arguments& more = {}) const {
    Process process(job(Arguments{out("run"), "--epochs=100000"} + more));
    if (process.wait_until([&] { return logged_step("run") > 0; })) kill(std::stoi(runs.read("1")), signal);
    return process.wait();
  }

  void expect_saved(const Outcome& outcome) const {
    EXPECT_EQ(outcome.status, 3);
    EXPECT_THAT(outcome.err, HasSubstr("Stopped by a signal"));
    EXPECT_EQ(Json::parse(checkpoint("run").metadata.at("twinfuse.progress"))["step"], logged_step("run"));
  }
};

constexpr double kRounding = 1e-4;

TEST_F(TwoRanks, WithSyncBnMatchOneRankWithTwiceTheBatch) {
  EXPECT_LT(distance_from_one_rank({"--check-every=2"}, {"--sync-bn"}), kRounding);
  EXPECT_NEAR(metrics("two").back()["loss"].get<double>(), metrics("one").back()["loss"].get<double>(), 1e-5);
  EXPECT_EQ(metrics("two").back()["test_accuracy"], metrics("one").back()["test_accuracy"]);
  EXPECT_GT(distance_from_one_rank({}, {}), 100 * kRounding);
}

TEST_F(TwoRanks, MatchOneRankOnStreamedImages) {
  const TemporaryFolder images;
  images.write_pngs("", patterns(90, 1));
  EXPECT_LT(distance_from_one_rank({"--data", images.path()}, {"--sync-bn"}), kRounding);
}

TEST_F(TwoRanks, OnTheGpuWithSyncBnMatchOneRankWithTwiceTheBatch) {
  TWINFUSE_NEED_GPU();
  const Arguments f32{"--backend=auto", "--no-tune", "--dtype=f32", "--no-tf32"};
  EXPECT_LT(distance_from_one_rank(f32, {"--sync-bn"}), kRounding);
}

void expect_to_have_learnt(const Outcome& outcome) {
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.json()["steps"], 48);
  EXPECT_GT(outcome.json()["test_accuracy"].get<double>(), 0.9);
}

TEST_F(TwoRanks, LearnIn16Bits) { expect_to_have_learnt(train_on_two({"--epochs=4", "--dtype=f16"})); }

TEST_F(TwoRanks, OnTheGpuLearnIn16BitsWithChecksAndReplays) {
  TWINFUSE_NEED_GPU();
  for (const Arguments& more : {Arguments{"--dtype=f16"}, {"--dtype=bf16", "--sync-bn", "--no-tune"}}) {
    const Outcome outcome =
        train_on_two(Arguments{"--backend=auto", "--epochs=4", "--check-every=24"} + more);
    expect_to_have_learnt(outcome);
    EXPECT_EQ(outcome.json()["replayed_steps"], 46);
  }
}

TEST_F(TwoRanks, ResumeBitForBitAndOnOneRankToo) {
  const Arguments flags{"--deterministic", "--augment", "--epochs=2"};
  const Outcome whole = train_on_two(flags + Arguments{out("whole")});
  ASSERT_EQ(train_on_two(flags + Arguments{out("cut"), "--max-steps=5"}).status, 0);
  std::filesystem::copy(runs.path() / "cut", runs.path() / "alone");
  ASSERT_EQ(train_on_two({out("cut"), "--resume"}).status, 0);
  EXPECT_EQ(distance(checkpoint("whole"), checkpoint("cut")), 0);
  EXPECT_EQ(train({out("whole"), "--evaluate"}).json()["test_accuracy"], whole.json()["test_accuracy"]);
  const Json alone = run({out("alone"), "--resume", "--json"}).json();
  EXPECT_EQ(alone["batch"], 16);
  EXPECT_EQ(alone["steps"], 24);
}

TEST_F(TwoRanks, RefuseToDiffer) {
  const TemporaryFolder other;
  other.write_dataset(patterns(200, 3), patterns(50, 2));
  for (const auto& [flag, cause] :
       {std::pair<std::string, std::string>{"--lr=0.3", "their flags"},
        {"--plant-fault=border-row", "--check-every=50"},
        {"--data=" + other.path().string(), "their data"},
        {"--data=/no/such/folder", "Rank 1: twinfuse-train: There is no data folder"}}) {
    const Outcome outcome = train_on_two({}, {flag});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

TEST_F(TwoRanks, EndWhenOneFindsAMismatch) {
  const Outcome outcome = train_on_two({"--check-every=5"}, {"--plant-fault=border-row:layer2.0.conv1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("Rank 1: "), HasSubstr("layer2.0.conv1")));
}

TEST_F(TwoRanks, EndWhenOneDies) {
  const Outcome outcome = after_signal_to_rank_1(SIGKILL);
  EXPECT_GT(outcome.status, 0);
  EXPECT_THAT(outcome.out + outcome.err, AllOf(HasSubstr("rank 1"), HasSubstr("signal 9")));
}

TEST_F(TwoRanks, OnTheGpuEndWhenOneDies) {
  TWINFUSE_NEED_GPU();
  const Outcome outcome = after_signal_to_rank_1(SIGKILL, {"--backend=auto", "--no-tune"});
  EXPECT_GT(outcome.status, 0);
  EXPECT_THAT(outcome.out + outcome.err, AllOf(HasSubstr("rank 1"), HasSubstr("signal 9")));
}

TEST_F(TwoRanks, EndWhenOneStalls) {
  const Outcome outcome = after_signal_to_rank_1(SIGSTOP, {"--timeout=8"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("Rank 0 has made no progress for 8 s"));
}

TEST_F(TwoRanks, SaveWhenOneIsAskedToStop) { expect_saved(after_signal_to_rank_1(SIGTERM)); }

TEST_F(TwoRanks, SaveWhenMpirunGetsSigusr2) {
  Process process(job({out("run"), "--epochs=100000"}));
  ASSERT_TRUE(process.wait_until([&] { return logged_step("run") > 0; }));
  process.send(SIGUSR2);
  const std::int64_t too_late = logged_step("run") + 2000;
  ASSERT_FALSE(process.wait_until([&] { return logged_step("run") > too_late; }));
  expect_saved(process.wait());
}

TEST_F(TwoRanks, OnTheGpuBothCaptureAgainWhenOneBans) {
  TWINFUSE_NEED_GPU();
  const Outcome outcome =
      train_on_two({"--backend=auto", "--no-tune", "--check-every=100", "--on-mismatch=ban"},
                   {"--plant-fault=border-row:layer2.0.conv1"});
  EXPECT_EQ(outcome.json()["steps"], 12) << outcome.err;
  EXPECT_GT(outcome.json()["mismatches"].get<int>(), 0);
  EXPECT_EQ(outcome.json()["replayed_steps"], 10);  // Rank 0's. Alone, it would replay the second step too.
}

}  // namespace
}  // namespace train
