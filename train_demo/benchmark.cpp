#include "train_demo/benchmark.hpp"

#include <algorithm>
#include <array>

#include "train_demo/errors.hpp"
#include "train_demo/images.hpp"
#include "train_demo/trainer.hpp"

namespace train {
namespace {

constexpr int kChannels = 3;
// Low enough that the one batch is not learned by heart, which would leave gradients of zero.
constexpr double kLearningRate = 1e-3;
constexpr int kSettledSteps = 3;
constexpr int kMaxWarmUpSteps = 100;
constexpr int kRuns = 5;
constexpr double kRunMilliseconds = 300;
constexpr double kMaxStepsPerRun = 50;

void load_random_batch(const Device& device, const Options& options, const ImageShape& shape,
                       Trainer& trainer) {
  const Images images = random_images(options.recipe.batch, shape, options.classes, options.seed);
  const DeviceImages bytes(device, images, measure_normalization(images));
  trainer.load(bytes.feed());
  device.context.synchronize(device.queue->stream());
}

// Steps until the loss scale has come down far enough for the optimizer to run.
void settle_loss_scale(Trainer& trainer) {
  for (StepState state = trainer.state(); state.good_steps < kSettledSteps; state = trainer.state()) {
    require_not_diverged(state);
    if (state.step >= kMaxWarmUpSteps) fail("The gradients still overflow after ", state.step, " steps.");
    trainer.step();
  }
}

}  // namespace

BenchmarkResult run_benchmark(const Device& device, const Options& options, const Stopwatch& since_start,
                              Console& console) {
  const ImageShape shape{.height = options.image_size, .width = options.image_size, .channels = kChannels};
  const twinfuse::DType dtype = options.dtype_on(device.context);
  console.say(text("Timing ", options.model.name, " in ", to_string(dtype), " on images of ", shape.height,
                   "x", shape.width, " pixels in ", options.classes, " classes, at batch ",
                   options.recipe.batch, "."));
  Trainer trainer(device, build_network(options.model, shape, options.classes),
                  {.input = {.n = options.recipe.batch, .h = shape.height, .w = shape.width, .dtype = dtype},
                   .schedule = {.peak = kLearningRate},
                   .seed = options.seed});
  if (options.explain) console.say(text(trainer.plan().report()));
  load_random_batch(device, options, shape, trainer);
  device.context.reset_peak_memory();

  const auto time_steps = [&](int steps) {
    return device.queue->milliseconds([&] {
      for (int step = 0; step < steps; ++step) trainer.step();
    }) / steps;
  };
  time_steps(2);  // The second is captured.
  const double startup_seconds = since_start.seconds();

  settle_loss_scale(trainer);
  const auto steps_per_run =
      static_cast<int>(std::clamp(kRunMilliseconds / time_steps(1), 1.0, kMaxStepsPerRun));
  time_steps(steps_per_run);  // Brings the clocks to where they stay under load.

  const StepState before = trainer.state();
  const std::int64_t replayed_before = trainer.counts().replayed;
  std::array<double, kRuns> times{};
  for (double& time : times) time = time_steps(steps_per_run);
  std::ranges::sort(times);
  const StepState after = trainer.state();
  require_not_diverged(after);

  return {.ms_per_step = times[kRuns / 2],
          .peak_bytes = device.context.memory_use().peak_bytes,
          .startup_seconds = startup_seconds,
          .loss = after.loss,
          .steps = after.step - before.step,
          .replayed_steps = trainer.counts().replayed - replayed_before,
          .skipped_steps = after.skipped_steps - before.skipped_steps};
}

}  // namespace train
