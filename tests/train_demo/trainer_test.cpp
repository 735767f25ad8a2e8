#include "train_demo/trainer.hpp"

#include "fixtures.hpp"
#include "support/gpu.hpp"
#include "train_demo/models.hpp"

namespace train {
namespace {

using twinfuse::BackendChoice;
using twinfuse::DType;

// A ResNet-8 with its data.
struct Session {
  Session(const Device& where, DType dtype, const Images& test_images = patterns(21, 2))
      : device(where),
        training(device, patterns(kImages, 1), kNormalization),
        test(device, test_images, kNormalization),
        order(device.upload(shuffled_order(kImages, 0, 0))),
        trainer(device, build_network(find_model("resnet8"), test_images.shape, 3),
                {.input = {.n = 8, .h = 8, .w = 8, .dtype = dtype},
                 .schedule = {.peak = 0.05, .steps = 20},
                 .training = shuffled(),
                 .test = test.feed()}) {}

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
  DeviceImages test;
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
  watched.trainer.test_accuracy();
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
    EXPECT_DOUBLE_EQ(session.trainer.test_accuracy(), 1.0 / 3);
    session.run(6);
  }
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
  EXPECT_EQ(replayed.trainer.test_accuracy(), uncaptured.trainer.test_accuracy());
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
