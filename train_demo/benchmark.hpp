#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "train_demo/console.hpp"
#include "train_demo/device.hpp"
#include "train_demo/options.hpp"

namespace train {

struct CheckCost {
  double first_check_seconds = 0;  // The first step, which also plans the twins. It is part of start-up.
  // Of the timed steps alone.
  std::int64_t checked_steps = 0;
  double ms_per_checked_step = 0;
};

struct BenchmarkResult {
  // The median of several runs. With checks, the mean over whole periods from one check to the next.
  double ms_per_step = 0;
  std::size_t peak_bytes = 0;  // While stepping, so without the scratch of tuning.
  double startup_seconds = 0;  // Until the step has run once and been captured.
  float loss = 0;              // Of the last step.
  // Of the timed steps alone.
  std::int64_t steps = 0;
  std::int64_t replayed_steps = 0;
  std::int64_t skipped_steps = 0;
  std::optional<CheckCost> check_cost = std::nullopt;
};

// Times forward, loss, backward, overflow check and optimizer on one random batch.
BenchmarkResult run_benchmark(const Device& device, const Options& options, const Stopwatch& since_start,
                              Console& console);

}  // namespace train
