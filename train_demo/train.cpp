// The training loop.
#include "train_demo/train.hpp"

#include <algorithm>

#include "train_demo/device_images.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

// Reading the loss waits for the GPU, so it is done rarely enough to cost nothing.
constexpr std::int64_t kGpuStepsBetweenLooks = 32;

}  // namespace

TrainingResult run_training(const Device& device, const Options& options, const Dataset& data,
                            Console& console) {
  const Recipe& recipe = options.recipe;
  const ImageShape& shape = data.training.shape;
  const twinfuse::DType dtype = options.dtype_on(device.context);
  const std::int64_t steps_per_epoch = data.training.count() / recipe.batch;
  const Schedule schedule{.peak = recipe.learning_rate, .steps = recipe.epochs * steps_per_epoch};
  const std::int64_t total_steps = std::min(schedule.steps, options.max_steps);
  console.say(text("Training ", options.model.name, " in ", to_string(dtype), " on ", data.training.count(),
                   " images of ", shape.height, "x", shape.width, " pixels in ", data.classes,
                   " classes: ", total_steps, " steps at batch ", recipe.batch, "."));

  const Normalization normalization = measure_normalization(data.training);
  const DeviceImages training_images(device, data.training, normalization);
  const DeviceImages test_images(device, data.test, normalization);
  const twinfuse::Buffer order = device.allocate<std::int32_t>(data.training.count());
  Feed feed = training_images.feed();
  feed.order = data_of<std::int32_t>(order);
  feed.augment = options.augment;
  feed.seed = options.seed;

  const Stopwatch planning;
  Trainer trainer(device, build_network(options.model, shape, data.classes),
                  {.input = {.n = recipe.batch, .h = shape.height, .w = shape.width, .dtype = dtype},
                   .schedule = schedule,
                   .initialization = {.seed = options.seed, .silent_bottlenecks = true},
                   .training = feed,
                   .test = test_images.feed(),
                   .overlap = options.overlap});
  console.say(text("Planned in ", fixed(planning.seconds(), 1), " s."));
  if (options.explain) console.say(text(trainer.plan().report()));

  TrainingResult result;
  double training_seconds = 0;
  const std::int64_t steps_between_looks = device.context.on_gpu() ? kGpuStepsBetweenLooks : 1;
  try {
    for (std::int64_t epoch = 0; result.state.step < total_steps; ++epoch) {
      const std::string title = text("Epoch ", epoch + 1, "/", recipe.epochs);
      const std::int64_t steps = std::min(steps_per_epoch, total_steps - result.state.step);
      const double earlier_losses = result.state.loss_sum;
      const Stopwatch stopwatch;
      device.write(order.data(), shuffled_order(data.training.count(), options.seed, epoch));

      for (std::int64_t step = 1; step <= steps; ++step) {
        trainer.step();
        if (step % steps_between_looks != 0 && step != steps) continue;
        result.state = trainer.state();
        result.images_per_second =
            static_cast<double>(result.state.step * recipe.batch) / (training_seconds + stopwatch.seconds());
        require_not_diverged(result.state);
        console.progress(title, step, steps,
                         text("loss ", fixed(result.state.loss, 3), ", ", fixed(result.images_per_second, 0),
                              " images/s"));
      }
      training_seconds += stopwatch.seconds();

      const double mean_loss = (result.state.loss_sum - earlier_losses) / static_cast<double>(steps);
      const double accuracy = trainer.test_accuracy();
      result.test_accuracy = accuracy;
      console.say(text(title, ": mean loss ", fixed(mean_loss, 4), ", test accuracy ",
                       fixed(100 * accuracy, 2), "%, ", fixed(stopwatch.seconds(), 1), " s"));
    }
    if (options.profile) result.profile = trainer.profile();
  } catch (const twinfuse::Error& error) {
    result.failure = error.what();
    // After other errors the device may be past answering.
    if (error.code() == twinfuse::ErrorCode::kMismatch) result.state = trainer.state();
  } catch (const std::exception& error) {
    result.failure = error.what();
  }
  result.counts = trainer.counts();
  return result;
}

}  // namespace train
