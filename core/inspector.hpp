// Runs the loops of core/definition/ on one device. It shares no code with any backend's plans.
#pragma once

#include "core/definition/tasks.hpp"
#include "core/definition/trial_data.hpp"

namespace twinfuse::core {

class Inspector {
 public:
  virtual ~Inspector() = default;

  // How many products it is worth spending on one convolution's samples.
  virtual std::int64_t term_budget() const = 0;

  // These only queue their work.
  virtual void apply(const TrialData& task, Stream stream) = 0;
  virtual void apply(const BiasVariance& task, Stream stream) = 0;
  // `sums` is zeroed device memory with sum_count(problem) entries.
  virtual void sum_channels(const Problem& problem, ChannelSums* sums, Stream stream) = 0;

  // These wait for the stream.
  virtual Tally tally(const Scan& scan, Stream stream) = 0;
  virtual Tally tally(const Sampling& sampling, Stream stream) = 0;
};

}  // namespace twinfuse::core
