#pragma once

#include <cstddef>
#include <cstdint>

#include "train_demo/console.hpp"
#include "train_demo/device.hpp"
#include "train_demo/options.hpp"

namespace train {

struct BenchmarkResult {
  double ms_per_step = 0;      // The median of several runs.
  std::size_t peak_bytes = 0;  // While stepping, so without the scratch of tuning.
  double startup_seconds = 0;  // Until the step has run once and been captured.
  float loss = 0;              // Of the last step.
  // Of the timed steps alone.
  std::int64_t steps = 0;
  std::int64_t replayed_steps = 0;
  std::int64_t skipped_steps = 0;
};

// Times forward, loss, backward, overflow check and optimizer on one random batch.
BenchmarkResult run_benchmark(const Device& device, const Options& options, const Stopwatch& since_start,
                              Console& console);

}  // namespace train
