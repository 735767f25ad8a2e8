// Backends named native, graph and legacy that compute on the CPU and misbehave as a script says, on a device
// whose clock, memory and health are scripted too.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "compat/platform.hpp"
#include "twinfuse/context.hpp"

namespace twinfuse::test {

inline constexpr core::OpKind kConv = core::OpKind::kConvForward;

enum class Flaw {
  kNone,
  kRefusesToBuild,
  kRefusesToRun,
  kKillsTheDevice,
  // These five spoil y.
  kBorderRow,
  kOnePercentOff,
  kUnwrittenElement,
  kSwallowsNan,
  kNotRepeatable,
  kSpoilsDx,
  kNeedsTransient,   // Its dw is wrong unless it writes its transient dy.
  kSpoilsTransient,  // That of an attached kBnApply.
  kPassesAtZero,     // For an op that recomputes its ReLU.
  kBiasedVariance,
  kRoundsPartialSums,   // A weight gradient that adds up its images in dw's own type.
  kRoundsEachImage,     // It rounds each image's part to that type, and adds those up exactly.
  kTwoRoundingsOff,     // In each element of a weight gradient.
  kSumsBeforeRounding,  // A convolution's moments are those of its f32 results.
  kLeavesResidue,       // A whole batch norm adds one rounding of mean * scale to its bias.
};

// One candidate.
struct Way {
  std::string name = "plan";
  double microseconds = 10;
  Flaw flaw = Flaw::kNone;
  core::Tier tier = core::Tier::kFused;
  std::size_t workspace_bytes = 0;
  bool compiles = false;
  bool exact = true;  // What it claims.
};

using Ways = std::vector<Way>;
// A backend that has no way refuses the op.
using Script = std::function<Ways(const std::string& backend, const core::Op& op)>;

// Every backend runs every op, fused or not.
Ways everything(const std::string& backend, const core::Op& op);
// Native runs the ops that have no decomposition, and nothing else runs.
Ways basic_ops(const std::string& backend, const core::Op& op);
// Like basic_ops, except that the basic ops of one kind have these ways, by backend.
Script with_ways(core::OpKind kind, std::map<std::string, Ways> ways);

// Must outlive the contexts and plans that it makes.
class Lab {
 public:
  enum class Event { kOffer, kBuild, kRun };

  explicit Lab(Script how) : script(std::move(how)) {}

  // Each has a device of its own. A context keeps nothing on disk unless the options name a folder.
  compat::Platform platform(BackendChoice choice);
  Context context(ContextOptions options = {});

  void record(Event event, const std::string& what);
  // Of the events since forget() whose text, such as "graph/fast conv_forward n=2 ...", contains `part`.
  int count(Event event, const std::string& part = {}) const;
  void forget();
  // How many of the plans that were built still exist.
  long live_plans() const { return plan_token.use_count() - 1; }

  Script script;
  std::string device_name = "Scripted device";
  std::atomic<bool> flaws_show = true;
  std::atomic<std::size_t> memory_limit = std::numeric_limits<std::size_t>::max();
  std::atomic<int> timings = 0;  // Calls of Device::time since forget().
  const std::shared_ptr<int> plan_token = std::make_shared<int>();

 private:
  mutable std::mutex mutex_;
  std::vector<std::pair<Event, std::string>> events_;
};

// "backend/plan" of the first kernel of that kind, or "nothing".
std::string runner(const Plan& plan, core::OpKind kind);
// The first report of "backend/plan" among the rejected. Throws if there is none.
CandidateReport rejection(const Plan& plan, const std::string& candidate);

}  // namespace twinfuse::test
