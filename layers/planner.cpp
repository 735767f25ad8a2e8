#include "layers/planner.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/text.hpp"

namespace twinfuse::layers {
namespace {

using compat::Policy;
using core::Op;
using Session = compat::Selector::Session;

// Of a schedule. The counts come first, and matter only when one API was asked for.
struct Cost {
  int unsolved = 0;
  int foreign = 0;    // Ops in which that API has no part.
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
    for (const core::Step& step : lower(*layer, input, settings, {with}).program.steps)
      result.push_back(step.op);
    return result;
  }
  // Equal blocks share a key, and so a record.
  std::string key() const {
    std::string text = "schedule";
    for (const Op& op : ops(Schedule(*layer, settings.dtype, settings.backward)))
      text += "; " + core::describe(op);
    return text;
  }
};

std::vector<Block> find_blocks(const core::LayerSpec& spec, Shape shape, Settings settings) {
  std::vector<Block> blocks;
  for (const auto& [layer, path] : core::flatten(spec)) {
    if (!layer->units.empty())
      blocks.push_back({layer, path, shape, settings, Schedule(*layer, settings.dtype, settings.backward)});
    settings.input_gradient = settings.input_gradient || !core::parameters(*layer).empty();
    shape = core::output_shape(*layer, shape, path);
  }
  return blocks;
}

class ScheduleSearch {
 public:
  // Under one API the schedule follows from what is admitted, so only the winner's ops need timing.
  ScheduleSearch(Session& session, const Policy& policy)
      : session_(session), policy_(policy), trying_{policy.own, policy.tune && policy.own.empty()} {}

  // Returns, for each block, the fused ops that were tried and are not to be had.
  std::vector<std::vector<CandidateReport>> run(std::vector<Block>& blocks) {
    std::map<std::string, compat::Record> records;
    std::vector<Op> likely;
    for (Block& block : blocks) {
      const auto record = session_.load(block.key(), policy_);
      if (record && block.schedule.set_values(record->schedule)) {
        records[block.key()] = *record;
        continue;
      }
      append(likely, block.ops(block.schedule));
      for (std::size_t knob = 0; knob < block.schedule.knob_count(); ++knob) {
        for (const Schedule& variant : block.schedule.variants(knob)) append(likely, block.ops(variant));
      }
    }
    session_.prepare(likely, trying_);

    std::vector<std::vector<CandidateReport>> rejected;
    for (Block& block : blocks) {
      const auto [place, fresh] = records.try_emplace(block.key());
      if (fresh) {
        place->second = climb(block);
        session_.save(place->first, policy_, place->second);
      }
      block.schedule.set_values(place->second.schedule);
      rejected.push_back(place->second.rejected);
    }
    return rejected;
  }

 private:
  static void append(std::vector<Op>& to, const std::vector<Op>& ops) {
    to.insert(to.end(), ops.begin(), ops.end());
  }

  // Turns one knob at a time, and keeps what helps.
  compat::Record climb(const Block& block) {
    compat::Record record;
    std::set<std::string> reported;
    for (const Op& op : block.ops(block.schedule)) reported.insert(core::describe(op));
    Schedule best = block.schedule;
    Cost lowest = cost(block.ops(best), reported, record);
    for (std::size_t knob = 0; knob < best.knob_count(); ++knob) {
      for (const Schedule& variant : best.variants(knob)) {
        const Cost each = cost(block.ops(variant), reported, record);
        if (!each.beats(lowest)) continue;
        best = variant;
        lowest = each;
      }
    }
    record.schedule = best.values();
    // The ops that run tell their own story in the report.
    for (const Op& op : block.ops(best)) {
      std::erase_if(record.rejected,
                    [&](const CandidateReport& each) { return each.op == core::describe(op); });
    }
    return record;
  }

  Cost cost(const std::vector<Op>& ops, std::set<std::string>& reported, compat::Record& record) {
    Cost total;
    const bool one_api = !policy_.own.empty();
    for (const Op& op : ops) {
      const compat::ChoicePtr choice = session_.resolve(op, trying_);
      total.unsolved += choice->found() ? 0 : 1;
      total.foreign += one_api && !choice->kernel_of(policy_.own) ? 1 : 0;
      for (const compat::KernelPtr& kernel : choice->kernels()) {
        total.unfused += one_api && kernel->tier != core::Tier::kFused ? 1 : 0;
        total.borrowed += one_api && kernel->backend != policy_.own ? 1 : 0;
        total.amount += trying_.tune ? kernel->microseconds : static_cast<double>(core::traffic(kernel->op));
      }
      if (!reported.insert(core::describe(op)).second) continue;
      for (const CandidateReport& each : choice->rejected) {
        if (each.verdict == Verdict::kWrong ||
            (each.verdict == Verdict::kRefused && op.is_convolution() && !choice->kernel)) {
          record.rejected.push_back(each);
        }
      }
    }
    return total;
  }

  Session& session_;
  const Policy& policy_;
  Policy trying_;
};

[[noreturn]] void fail_unsupported(const core::Step& step, const compat::Choice& choice) {
  std::string reasons;
  for (const CandidateReport& each : choice.rejected) {
    reasons += core::text(" ", each.backend, each.plan.empty() ? "" : " ", each.plan, " is ",
                          to_string(each.verdict), ": ", each.reason, ".");
  }
  core::fail(ErrorCode::kUnsupported, "No allowed backend has a right plan for layer ", step.layer, ", op ",
             core::describe(step.op), ".", reasons);
}

}  // namespace

Planned plan_layer(compat::Engine& engine, const core::LayerSpec& spec, const Shape& input,
                   const Settings& settings) {
  Session session(engine.selector);
  const Policy policy = engine.policy();
  std::vector<Block> blocks = find_blocks(spec, input, settings);
  // The CPU keeps the plain schedule: fusing gains it nothing, and other backends are measured against it.
  const auto rejected = engine.platform.choice == BackendChoice::kReference
                            ? std::vector<std::vector<CandidateReport>>(blocks.size())
                            : ScheduleSearch(session, policy).run(blocks);
  Planned planned;
  std::vector<Schedule> schedules;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    schedules.push_back(blocks[i].schedule);
    planned.report.schedules.push_back(
        {blocks[i].path, blocks[i].schedule.describe(*blocks[i].layer), rejected[i]});
  }

  planned.lowered = lower(spec, input, settings, schedules);
  core::Program& program = planned.lowered.program;
  std::vector<Op> ops;
  ops.reserve(program.steps.size());
  for (const core::Step& step : program.steps) ops.push_back(step.op);
  session.prepare(ops, policy);
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    const core::Step& step = program.steps[i];
    const compat::ChoicePtr choice = session.resolve(step.op, policy);
    if (!choice->found()) fail_unsupported(step, *choice);
    compat::expand(*choice, step, program.tensor_bytes, planned.instructions);
    const bool backward = i >= planned.lowered.forward_steps;
    if (!backward) planned.forward_instructions = planned.instructions.size();
    OpReport report{step.layer, core::describe(step.op), backward, {}, choice->all_rejected()};
    for (const compat::KernelPtr& kernel : choice->kernels())
      report.runs.push_back(kernel->report(Verdict::kChosen));
    planned.report.ops.push_back(std::move(report));
  }
  return planned;
}

}  // namespace twinfuse::layers
