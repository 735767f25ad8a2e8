// Keeps an engine for each GPU, and the runners that it has planned: frameworks make a plan anew at every
// step.
#pragma once

#include "shim/log.hpp"
#include "shim/machine.hpp"
#include "shim/report.hpp"

namespace twinfuse::shim {

// Any thread may use it. Its arguments must outlive it, and it must outlive its runners.
class Planner {
 public:
  Planner(const Settings& settings, const Machine& machine, Log& log)
      : settings_(settings), machine_(machine), log_(log) {}

  // Fills in as much of the outcome as it gets to. A pack that it has seen costs no call to the GPU.
  // Throws Refusal and Error.
  void plan(const PlanKey& key, Stream stream, Outcome& outcome);
  // One for each GPU that was used.
  std::vector<CheckSummary> check_summaries() const;

 private:
  compat::Engine& engine(int device);

  const Settings& settings_;
  const Machine& machine_;
  Log& log_;
  mutable std::mutex opening_;
  std::map<int, std::unique_ptr<compat::Engine>> engines_;
  std::mutex keeping_;
  std::map<PlanKey, Outcome> kept_;
};

}  // namespace twinfuse::shim
