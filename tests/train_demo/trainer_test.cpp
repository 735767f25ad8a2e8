#include "train_demo/trainer.hpp"

#include "fixtures.hpp"
#include "support/gpu.hpp"
#include "train_demo/batches.hpp"
#include "train_demo/models.hpp"

namespace train {
namespace {

using twinfuse::BackendChoice;
using twinfuse::DType;

// A ResNet-8 with its data.
struct Session {
  Session(const Device& where, DType dtype, Images test_images = patterns(21, 2))
      : device(where),
        training(device, patterns(kImages, 1), kNormalization),
        test(std::move(test_images)),
        order(device.upload(shuffled_order(kImages, 0, 0))),
        trainer(device, build_network(find_model("resnet8"), test.shape, 3),
                {.input = {.n = 8, .h = 8, .w = 8, .dtype = dtype},
                 .schedule = {.peak = 0.05, .steps = 20},
                 .training = shuffled(),
                 .test = kNormalization},
                {}) {}

  double test_accuracy() const {
    Ranks alone;
    Console console = Console::standard();
    SkippedImages skipped(console);
    const auto logits_of = [this](const Images& images) { return trainer.logits(images); };
    return score_split(test, test.shape, {.batch = 8}, alone, skipped, logits_of).accuracy();
  }

  Feed shuffled() const {
    Feed feed = training.feed();
    feed.order = data_of<std::int32_t>(order);
    feed.augment = true;
    return feed;
  }

  void run(int steps) {
    for (int step = 0; step < steps; ++step) trainer.step();
  }

  std::vector<float> weights() const {
    return device.read<float>(trainer.parameters().flat().weights, trainer.parameters().flat().count);
  }

  static constexpr int kImages = 64;
  static constexpr Normalization kNormalization{.mean = {128}, .inverse_std = {1.0F / 74}};
  const Device& device;
  DeviceImages training;
  Images test;
  twinfuse::Buffer order;
  Trainer trainer;
};

// Stands in for a CUDA stream: a replay runs the work again.
class ReplayingQueue final : public Queue {
 public:
  explicit ReplayingQueue(int& captures) : captures_(captures) {}
  twinfuse::Stream stream() const override { return nullptr; }
  Work capture(const Work& work) override {
    ++captures_;
    return work;
  }
  double milliseconds(const Work& /*work*/) override { throw std::logic_error("Nothing is timed here."); }

 private:
  int& captures_;
};

TEST(Trainer, CapturesOnceAndReplaysEveryStepThatIsNotChecked) {
  int captures = 0;
  Device device({.backend = BackendChoice::kReference, .check_every = 4});
  device.queue = std::make_unique<ReplayingQueue>(captures);
  Session session(device, DType::kF32);
  session.run(8);
  EXPECT_EQ(captures, 1);
  EXPECT_EQ(session.trainer.counts().checked, 2);
  EXPECT_EQ(session.trainer.counts().replayed, 6);
  EXPECT_EQ(session.trainer.state().step, 8);
}

TEST(Trainer, NeitherChecksNorTestsChangeTheWeights) {
  const Device plain({.backend = BackendChoice::kReference, .deterministic = true});
  const Device checking({.backend = BackendChoice::kReference, .deterministic = true, .check_every = 2});
  Session alone(plain, DType::kF32);
  Session watched(checking, DType::kF32);
  const std::vector<float> initial = alone.weights();
  alone.run(4);
  watched.run(2);
  watched.test_accuracy();
  watched.run(2);
  EXPECT_NE(alone.weights(), initial);
  EXPECT_EQ(alone.weights(), watched.weights());
}

TEST(Trainer, TestsEveryImageOnceWithAShortLastBatch) {
  // Each image comes with each label, so exactly one in three is right, whatever the network says.
  const Images distinct = patterns(7, 2);
  Images test{.shape = distinct.shape};
  for (int label = 0; label < 3; ++label) {
    test.pixels.insert(test.pixels.end(), distinct.pixels.begin(), distinct.pixels.end());
    test.labels.insert(test.labels.end(), 7, label);
  }
  const Device device({.backend = BackendChoice::kReference});
  Session session(device, DType::kF32, test);
  for (int round = 0; round < 3; ++round) {
    EXPECT_DOUBLE_EQ(session.test_accuracy(), 1.0 / 3);
    session.run(6);
  }
}

TEST(PredictedClass, IsTheFirstLargestAndNoneWithANan) {
  EXPECT_EQ(predicted_class(std::vector<float>{1, 3, 3}), 1);
  EXPECT_EQ(predicted_class(std::vector<float>{-INFINITY, -1, -2}), 1);
  EXPECT_EQ(predicted_class(std::vector<float>{5, 1, NAN}), 3);
}

// One of two ranks. The other has gradients of zero, or else overflows.
class ScriptedReducer final : public Reducer {
 public:
  struct Piece {
    std::byte* begin;
    std::byte* end;
  };

  void sum(double* /*values*/, std::size_t /*count*/) override { pieces_before_last_norm = pieces.size(); }
  void start_sum(void* values, std::size_t count, DType dtype) override {
    auto* const begin = static_cast<std::byte*>(values);
    pieces.push_back({begin, begin + count * size_of(dtype)});
    if (other_overflows && dtype == DType::kF16) *static_cast<std::uint16_t*>(values) = 0x7C00;
  }
  void finish_sums() override {}

  bool other_overflows = false;
  std::vector<Piece> pieces;
  std::size_t pieces_before_last_norm = 0;
};

struct Rank {
  Rank()
      : trainer(device, build_network(find_model("resnet8"), images.feed().shape, 3),
                {.input = {.n = 8, .h = 8, .w = 8, .dtype = DType::kF16},
                 .schedule = {.peak = 0.05},
                 .training = images.feed(),
                 .resumed = StepState{.loss_scale = 8},
                 .reducer = &reducer,
                 .ranks = 2,
                 .synchronize_bn = true},
                {}) {}

  const Device device{{.backend = BackendChoice::kReference}};
  const DeviceImages images{device, patterns(8, 1), Session::kNormalization};
  ScriptedReducer reducer;
  Trainer trainer;
};

TEST(Trainer, SumsEachGradientOnceAndStartsDuringTheBackwardPass) {
  Rank rank;
  rank.trainer.step();
  EXPECT_GE(rank.reducer.pieces_before_last_norm, 3);
  for (const twinfuse::TensorView& gradient : rank.trainer.parameters().gradients()) {
    if (gradient.data == nullptr) continue;
    auto* const begin = static_cast<std::byte*>(gradient.data);
    auto* const end = begin + twinfuse::element_count(gradient.shape) * size_of(gradient.dtype);
    const auto& pieces = rank.reducer.pieces;
    EXPECT_EQ(
        std::ranges::count_if(pieces, [&](auto piece) { return piece.begin <= begin && end <= piece.end; }),
        1);
    EXPECT_EQ(
        std::ranges::count_if(pieces, [&](auto piece) { return piece.begin < end && begin < piece.end; }), 1);
  }
}

TEST(Trainer, SkipsAStepThatOverflowsOnAnotherRank) {
  Rank rank;
  const auto weights = [&] {
    return rank.trainer.parameters().to_tensors(rank.device).at("fc.weight").bytes;
  };
  const auto initial = weights();
  rank.reducer.other_overflows = true;
  rank.trainer.step();
  EXPECT_EQ(weights(), initial);
  EXPECT_EQ(rank.trainer.state().loss_scale, 4);
  rank.reducer.other_overflows = false;
  rank.trainer.step();
  EXPECT_NE(weights(), initial);
  EXPECT_EQ(rank.trainer.state().skipped_steps, 1);
}

TEST(Trainer, ScalesTheLossInF16Alone) {
  const Device device({.backend = BackendChoice::kReference});
  EXPECT_EQ(Session(device, DType::kF16).trainer.state().loss_scale, 65536);
  EXPECT_EQ(Session(device, DType::kBF16).trainer.state().loss_scale, 1);
  EXPECT_EQ(Session(device, DType::kF32).trainer.state().loss_scale, 1);
}

TEST(GpuTrainer, ReplayedStepsAreBitIdenticalToUncapturedOnes) {
  TWINFUSE_NEED_GPU();
  constexpr int kSteps = 12;
  const Device device({.deterministic = true, .check_every = 8});
  Session replayed(device, DType::kF16);
  Session uncaptured(device, DType::kF16);
  const std::vector<float> initial = replayed.weights();
  replayed.run(kSteps);
  for (int step = 0; step < kSteps; ++step) uncaptured.trainer.step_uncaptured(false);
  EXPECT_EQ(replayed.trainer.counts().replayed, kSteps - 2);
  EXPECT_EQ(replayed.trainer.state().step, kSteps);
  EXPECT_EQ(replayed.trainer.state().loss_sum, uncaptured.trainer.state().loss_sum);
  EXPECT_NE(replayed.weights(), initial);
  EXPECT_EQ(replayed.weights(), uncaptured.weights());
  EXPECT_EQ(replayed.test_accuracy(), uncaptured.test_accuracy());
}

TEST(GpuQueue, StillWorksAfterACaptureThatThrew) {
  TWINFUSE_NEED_GPU();
  const Device device({});
  EXPECT_THROW(device.queue->capture([] { throw std::logic_error("On purpose."); }), std::logic_error);

  const twinfuse::Buffer losses = device.upload<float>({1, 3});
  const twinfuse::Buffer state = device.upload<StepState>({StepState{}});
  const Queue::Work replay = device.queue->capture([&] {
    device.kernels->finish_step({.size = 2, .losses = data_of<float>(losses)}, {}, {},
                                data_of<StepState>(state));
  });
  for (int step = 0; step < 3; ++step) replay();
  EXPECT_EQ(device.read<StepState>(state.data(), 1).front().loss_sum, 6);
}

}  // namespace
}  // namespace train
