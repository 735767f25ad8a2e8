#pragma once

#include <optional>
#include <string>

#include "train_demo/job.hpp"
#include "train_demo/trainer.hpp"

namespace train {

// How far a run got.
struct TrainingResult {
  StepState state = {};
  StepCounts counts = {};
  double images_per_second = 0;              // Of all ranks, in training steps, checked ones included.
  std::optional<Score> test = std::nullopt;  // After the last epoch that was finished or cut short.
  std::int64_t skipped_images = 0;
  bool interrupted = false;  // By a signal, and saved.
  std::string failure = {};  // What else stopped the run. The other ranks know nothing of it.
  std::optional<twinfuse::Profile> profile = std::nullopt;
};

// Throws only before the first step. A later failure is in the result.
TrainingResult run_training(const Device& device, TrainingJob& job, Ranks& ranks, Console& console);

}  // namespace train
