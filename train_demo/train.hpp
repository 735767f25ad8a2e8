#pragma once

#include <optional>
#include <string>

#include "train_demo/console.hpp"
#include "train_demo/data/mnist.hpp"
#include "train_demo/options.hpp"
#include "train_demo/trainer.hpp"

namespace train {

// How far a run got.
struct TrainingResult {
  StepState state = {};
  StepCounts counts = {};
  double images_per_second = 0;                        // In training steps, checked ones included.
  std::optional<double> test_accuracy = std::nullopt;  // After the last epoch that was finished or cut short.
  std::string failure = {};                            // What stopped the run, if anything did.
  std::optional<twinfuse::Profile> profile = std::nullopt;
};

// Throws only before the first step. A later failure is in the result.
TrainingResult run_training(const Device& device, const Options& options, const Dataset& data,
                            Console& console);

}  // namespace train
