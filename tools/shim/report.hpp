// The migration report: each distinct plan that the program asked for, how it ran, and the layer that covers
// it.
#pragma once

#include <atomic>

#include "shim/runner.hpp"
#include "shim/settings.hpp"

namespace twinfuse::shim {

// What makes a plan distinct: its GPU and its const pack.
using PlanKey = std::pair<int, ConstPack>;

// What cudnnMakeFusedOpsPlan came to.
struct Outcome {
  std::shared_ptr<const Recipe> recipe = nullptr;  // Null if the pack makes no sense to the shim.
  std::shared_ptr<const Runner> runner = nullptr;  // Null if cuDNN runs it, or nothing does.
  std::size_t workspace_bytes = 0;
  std::string refusal = {};
};

struct PlanUse {
  std::atomic<std::int64_t> made = 0, executed = 0;
  std::atomic<std::int64_t> count =
      0;  // The last accumulation count, which is all that op 2 knows of its shape.
};

// Any thread may use it.
class Report {
 public:
  explicit Report(Settings settings) : settings_(std::move(settings)) {}

  // Null if no report was asked for. `fresh` tells whether the report has changed by more than a count.
  std::shared_ptr<PlanUse> note(const PlanKey& key, const Outcome& outcome, bool& fresh);
  // Throws ErrorCode::kIo.
  void write() const;

 private:
  struct Entry {
    std::size_t number = 0;
    Outcome outcome = {};
    std::shared_ptr<PlanUse> use = std::make_shared<PlanUse>();
  };

  Settings settings_;
  mutable std::mutex mutex_;
  std::map<PlanKey, Entry> entries_;
};

}  // namespace twinfuse::shim
