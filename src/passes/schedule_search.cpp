#include "passes/schedule_search.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/text.hpp"
#include "passes/exchange.hpp"

namespace twinfuse::layers {
namespace {

using compat::Policy;
using core::Op;
using Session = compat::Selector::Session;

// Of a schedule. The counts come first, and matter only when one API was asked for.
struct Cost {
  int unsolved = 0;
  int foreign = 0;    // The kernels of ops in which that API has no part.
  int unfused = 0;    // Its calls that are not its fused ones.
  int borrowed = 0;   // The helper's kernels.
  double amount = 0;  // Microseconds if timed, else bytes moved.

  // A timing has to win by more than its noise, so that the more exact schedule keeps a tie.
  bool beats(const Cost& other) const {
    constexpr double kMargin = 2;
    return std::tuple(unsolved, foreign, unfused, borrowed, amount + kMargin) <
           std::tuple(other.unsolved, other.foreign, other.unfused, other.borrowed, other.amount);
  }
};

// One layer with units, at its place in the network.
struct Block {
  const core::LayerSpec* layer;
  std::string path;
  Shape input;
  Settings settings;
  Schedule schedule;

  std::vector<Op> ops(const Schedule& with) const {
    std::vector<Op> result;
    for (const core::Step& step : lower(*layer, input, settings, {with}).program.steps) {
      if (needs_backend(step.op)) result.push_back(step.op);
    }
    return result;
  }
  // Equal blocks share a key, and so a record.
  std::string key() const {
    std::string text = settings.synchronized ? "synchronized schedule" : "schedule";
    for (const Op& op : ops(schedule)) text += "; " + core::describe(op);
    return text;
  }
};

std::vector<Block> find_blocks(const core::LayerSpec& spec, Shape shape, Settings settings) {
  std::vector<Block> blocks;
  for (const auto& [layer, path] : core::flatten(spec)) {
    if (!layer->units.empty())
      blocks.push_back(
          {layer, path, shape, settings,
           Schedule(*layer, settings.dtype, settings.backward, settings.mixed, settings.synchronized)});
    settings.input_gradient = settings.input_gradient || !core::parameters(*layer).empty();
    shape = core::output_shape(*layer, shape, path, settings.synchronized);
  }
  return blocks;
}

// With timing among all backends, every schedule's ops are built and timed. Otherwise the cost follows from
// what is admitted, so the search runs on forecasts, resolves only the ops of its winners, and goes again
// until no forecast is left among them.
class ScheduleSearch {
 public:
  ScheduleSearch(Session& session, const Policy& policy)
      : session_(session), policy_(policy), timed_(policy.tune && policy.own.empty()) {}

  // By the blocks' keys.
  std::map<std::string, compat::Record> run(const std::vector<Block>& blocks) {
    std::map<std::string, compat::Record> records;
    std::vector<std::pair<std::string, const Block*>> open;
    std::vector<Op> likely;
    for (const Block& block : blocks) {
      const auto [place, fresh] = records.try_emplace(block.key());
      if (!fresh) continue;
      const auto record = session_.load(place->first, policy_);
      if (record && Schedule(block.schedule).set_values(record->schedule)) {
        place->second = *record;
        continue;
      }
      open.emplace_back(place->first, &block);
      append(likely, block.ops(block.schedule));
      for (std::size_t knob = 0; knob < block.schedule.knob_count(); ++knob) {
        for (const Schedule& variant : block.schedule.variants(knob)) append(likely, block.ops(variant));
      }
    }
    session_.prepare(likely, trying());

    std::vector<Op> forecasts;
    do {
      session_.prepare(forecasts, policy_);
      for (const Op& op : std::exchange(forecasts, {}))
        resolved_[core::describe(op)] = session_.resolve(op, policy_);
      for (const auto& [key, block] : open) records[key] = climb(*block, forecasts);
    } while (!forecasts.empty());
    for (const auto& [key, block] : open) session_.save(key, policy_, records[key]);
    return records;
  }

 private:
  static void append(std::vector<Op>& to, const std::vector<Op>& ops) {
    to.insert(to.end(), ops.begin(), ops.end());
  }

  Policy trying() const { return timed_ ? policy_ : Policy{.own = policy_.own, .forecast = true}; }

  // Turns one knob at a time, and keeps what helps. Adds the winner's ops that are not yet resolved to
  // `forecasts`.
  compat::Record climb(const Block& block, std::vector<Op>& forecasts) {
    std::map<std::string, compat::ChoicePtr> seen;
    Schedule best = block.schedule;
    Cost lowest = cost(block.ops(best), seen);
    for (std::size_t knob = 0; knob < best.knob_count(); ++knob) {
      for (const Schedule& variant : best.variants(knob)) {
        const Cost each = cost(block.ops(variant), seen);
        if (!each.beats(lowest)) continue;
        best = variant;
        lowest = each;
      }
    }
    for (const Op& op : block.ops(best)) {
      if (!timed_ && !resolved_.contains(core::describe(op))) forecasts.push_back(op);
      seen.erase(core::describe(op));  // The ops that run tell their own story in the report.
    }
    compat::Record record{.schedule = best.values()};
    for (const auto& [name, choice] : seen) {
      const bool missed =
          choice->op.is_convolution() && !choice->kernel && choice->op.moments != core::Moments::kCentred;
      for (const CandidateReport& each : choice->rejected) {
        if (each.verdict == Verdict::kRefused && missed) record.rejected.push_back(each);
      }
      compat::add_once(record.rejected, choice->failures());
    }
    return record;
  }

  Cost cost(const std::vector<Op>& ops, std::map<std::string, compat::ChoicePtr>& seen) {
    Cost total;
    const bool one_api = !policy_.own.empty();
    for (const Op& op : ops) {
      const std::string name = core::describe(op);
      compat::ChoicePtr& choice = seen[name];
      if (!choice) choice = resolved_.contains(name) ? resolved_[name] : session_.resolve(op, trying());
      total.unsolved += choice->found() ? 0 : 1;
      const bool foreign = one_api && !choice->kernel_of(policy_.own);
      for (const compat::KernelPtr& kernel : choice->kernels()) {
        total.foreign += foreign ? 1 : 0;
        total.unfused += one_api && kernel->tier != core::Tier::kFused ? 1 : 0;
        total.borrowed += one_api && kernel->backend != policy_.own ? 1 : 0;
        total.amount += timed_ ? kernel->microseconds : static_cast<double>(core::traffic(kernel->op));
      }
    }
    return total;
  }

  Session& session_;
  const Policy& policy_;
  bool timed_;
  std::map<std::string, compat::ChoicePtr> resolved_;
};

}  // namespace

std::vector<ChosenSchedule> search_schedules(Session& session, const Policy& policy,
                                             const core::LayerSpec& spec, const Shape& input,
                                             const Settings& settings) {
  const std::vector<Block> blocks = find_blocks(spec, input, settings);
  const std::map<std::string, compat::Record> records = ScheduleSearch(session, policy).run(blocks);
  std::vector<ChosenSchedule> chosen;
  for (const Block& block : blocks) {
    const compat::Record& record = records.at(block.key());
    chosen.push_back({block.schedule, record.rejected});
    chosen.back().schedule.set_values(record.schedule);
  }
  return chosen;
}

}  // namespace twinfuse::layers
