// Runs the loops of compat/definition/ on one device. It shares no code with any backend's plans.
#pragma once

#include <span>
#include <variant>

#include "compat/definition/faults.hpp"
#include "compat/definition/tasks.hpp"
#include "compat/definition/trial_data.hpp"
#include "compat/definition/two_runs.hpp"

namespace twinfuse::core {

// Each is a loop of apply(i) for i below count().
using ElementTask = std::variant<TrialData, BiasVariance, UnroundMean, Jitter, LeaveResidue, TakeDecisions>;

class Inspector {
 public:
  virtual ~Inspector() = default;

  // How many products it is worth spending on one convolution's samples.
  virtual std::int64_t term_budget() const = 0;

  // How many tallies one scan needs room for.
  virtual std::size_t tallies_per_scan() const = 0;

  // The rest only queue their work, and all that they point at is device memory.
  virtual void apply(const ElementTask& task, Stream stream) = 0;
  // `sums` is zeroed, and has an entry for each channel, each row of a layer norm, or each sample.
  virtual void sum_channels(const Problem& problem, ChannelSums* sums, Stream stream) = 0;
  virtual void sum_rows(const Problem& problem, ChannelSums* sums, Stream stream) = 0;
  virtual void sum_samples(const Scan& scan, ChannelSums* sums, Stream stream) = 0;
  // Writes the tally of scans[i] to results[i]. `workspace` has tallies_per_scan() entries for each.
  virtual void tally(std::span<const Scan> scans, Tally* results, Tally* workspace, Stream stream) = 0;
  virtual void tally(const Difference& difference, Tally* result, Tally* workspace, Stream stream) = 0;
};

}  // namespace twinfuse::core
