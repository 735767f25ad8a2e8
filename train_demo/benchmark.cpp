#include "train_demo/benchmark.hpp"

#include <algorithm>
#include <array>

#include "train_demo/device_images.hpp"
#include "train_demo/errors.hpp"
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
constexpr std::int64_t kMinCheckPeriods = 3;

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

// In milliseconds, for all of them.
double time_steps(const Device& device, Trainer& trainer, std::int64_t steps) {
  return device.queue->milliseconds([&] {
    for (std::int64_t step = 0; step < steps; ++step) trainer.step();
  });
}

double median_ms_per_step(const Device& device, Trainer& trainer, std::int64_t steps_per_run) {
  std::array<double, kRuns> times{};
  for (double& time : times) time = time_steps(device, trainer, steps_per_run);
  std::ranges::sort(times);
  return times[kRuns / 2] / static_cast<double>(steps_per_run);
}

struct TimeSpent {
  double checked_ms = 0;
  double unchecked_ms = 0;
};

TimeSpent time_with_checks(const Device& device, Trainer& trainer, std::int64_t steps, std::int64_t period) {
  TimeSpent spent;
  const std::int64_t end = trainer.counts().finished + steps;
  while (trainer.counts().finished < end) {
    const std::int64_t step = trainer.counts().finished;
    if (device.context.check_due(step)) {
      spent.checked_ms += time_steps(device, trainer, 1);
    } else {
      spent.unchecked_ms += time_steps(device, trainer, std::min(period - step % period, end - step));
    }
  }
  return spent;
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
                   .overlap = options.overlap},
                  {.seed = options.seed});
  if (options.explain) console.say(text(trainer.plan().report()));
  load_random_batch(device, options, shape, trainer);
  device.context.reset_peak_memory();

  const double first_step_seconds = time_steps(device, trainer, 1) / 1000;
  time_steps(device, trainer, 1);  // The second is captured.
  BenchmarkResult result{.startup_seconds = since_start.seconds()};

  settle_loss_scale(trainer);
  const auto steps_per_run = static_cast<std::int64_t>(
      std::clamp(kRunMilliseconds / time_steps(device, trainer, 1), 1.0, kMaxStepsPerRun));
  time_steps(device, trainer, steps_per_run);  // Brings the clocks to where they stay under load.

  const StepState before = trainer.state();
  const StepCounts counts_before = trainer.counts();
  if (const std::int64_t period = options.context.check_every; period > 0) {
    const std::int64_t steps = period * std::max(kMinCheckPeriods, kRuns * steps_per_run / period);
    console.say(text("Timing ", steps, " steps, with a check in one of every ", period, "."));
    const TimeSpent spent = time_with_checks(device, trainer, steps, period);
    const std::int64_t checked = trainer.counts().checked - counts_before.checked;
    result.ms_per_step = (spent.checked_ms + spent.unchecked_ms) / static_cast<double>(steps);
    result.check_cost = CheckCost{.first_check_seconds = first_step_seconds,
                                  .checked_steps = checked,
                                  .ms_per_checked_step = spent.checked_ms / static_cast<double>(checked)};
  } else {
    result.ms_per_step = median_ms_per_step(device, trainer, steps_per_run);
  }
  const StepState after = trainer.state();
  require_not_diverged(after);

  result.peak_bytes = device.context.memory_use().peak_bytes;
  result.loss = after.loss;
  result.steps = after.step - before.step;
  result.replayed_steps = trainer.counts().replayed - counts_before.replayed;
  result.skipped_steps = after.skipped_steps - before.skipped_steps;
  if (options.profile) result.profile = trainer.profile();
  return result;
}

}  // namespace train
