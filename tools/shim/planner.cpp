#include "shim/planner.hpp"

#include "shim/refusal.hpp"

namespace twinfuse::shim {

compat::Engine& Planner::engine(int device) {
  const std::lock_guard lock(opening_);
  if (engines_.contains(device)) return *engines_.at(device);
  const ContextOptions options{
      .backend = settings_.mode == ShimMode::kGraph ? BackendChoice::kGraph : BackendChoice::kAuto,
      .on_mismatch = OnMismatch::kLog,
      .log = [this](LogLevel /*level*/, const std::string& message) { log_.say(message); }};
  auto opened = std::make_unique<compat::Engine>(machine_.open(options.backend, device), options);
  return *(engines_[device] = std::move(opened));
}

void Planner::plan(const PlanKey& key, Stream stream, Outcome& outcome) {
  if (const std::lock_guard lock(keeping_); kept_.contains(key)) {
    outcome = kept_.at(key);
    return;
  }
  outcome.recipe = std::make_shared<const Recipe>(translate(key.second, settings_));
  if (machine_.is_capturing(stream)) {
    not_supported("A new plan of ", name(key.second.op),
                  " has to be timed and admitted, which cannot be done ",
                  "while the stream is captured. Run one step before the capture.");
  }
  compat::Engine& on = engine(key.first);
  on.platform.device->synchronize(stream);  // The program's own work would distort the timing.
  outcome.runner = std::make_shared<const Runner>(*outcome.recipe, on);
  outcome.workspace_bytes = outcome.runner->workspace_bytes();

  const std::lock_guard lock(keeping_);
  if (kept_.size() >= compat::Selector::kCachedChoices)
    std::erase_if(kept_, [](const auto& entry) {
      return entry.second.runner.use_count() == 1 && !entry.second.runner->pinned();
    });
  kept_.emplace(key, outcome);
}

std::vector<CheckSummary> Planner::check_summaries() const {
  const std::lock_guard lock(opening_);
  std::vector<CheckSummary> summaries;
  summaries.reserve(engines_.size());
  for (const auto& entry : engines_) summaries.push_back(entry.second->checker.summary());
  return summaries;
}

}  // namespace twinfuse::shim
