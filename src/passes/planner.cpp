#include "passes/planner.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.hpp"
#include "passes/exchange.hpp"
#include "passes/junctions.hpp"
#include "passes/schedule_search.hpp"

namespace twinfuse::layers {
namespace {

using compat::ChoicePtr;
using compat::Precedent;
using Session = compat::Selector::Session;

constexpr std::size_t kKeptPrecedents = 256;

std::string family_of(const Layer& layer, const Settings& settings) {
  return core::text(to_string(Spec{layer, {.dtype = settings.dtype}, settings.tf32}), " ",
                    settings.input_gradient, settings.frozen_bn_gradients, settings.synchronized);
}

// Null if the family was never tuned, or was at this very size.
const Precedent* nearest(const std::list<Precedent>& precedents, const std::string& family,
                         const Shape& input) {
  const auto distance = [&](const Precedent& each) {
    double sum = 0;
    for (const int axis : {0, 1, 2})
      sum += std::abs(std::log(static_cast<double>(each.input[axis]) / static_cast<double>(input[axis])));
    return sum;
  };
  const Precedent* best = nullptr;
  for (const Precedent& each : precedents) {
    if (each.family == family && (best == nullptr || distance(each) < distance(*best))) best = &each;
  }
  return best != nullptr && best->input != input ? best : nullptr;
}

// Where the fastest way compiles, other sizes are to follow the fastest that does not.
void keep_as_precedent(compat::Engine& engine, Session& session, Precedent precedent) {
  compat::Policy precompiled = engine.policy();
  precompiled.compile = false;
  for (ChoicePtr& choice : precedent.choices) {
    if (std::ranges::none_of(choice->kernels(), &compat::Kernel::compiles)) continue;
    if (ChoicePtr other = session.resolve(choice->op, precompiled); other->found()) choice = std::move(other);
  }
  std::erase_if(engine.precedents, [&](const Precedent& each) {
    return each.family == precedent.family && each.input == precedent.input;
  });
  engine.precedents.push_front(std::move(precedent));
  if (engine.precedents.size() > kKeptPrecedents) engine.precedents.pop_back();
}

// Wrong and banned plans on the losing side of junctions, by the description of an op on the winning side.
using JunctionFailures = std::multimap<std::string, CandidateReport>;

void add_to_report(const JunctionFailures& failures, std::vector<OpReport>& ops) {
  for (const auto& [winner, failure] : failures) {
    const auto found = std::ranges::find(ops, winner, &OpReport::op);  // A later junction may have taken it.
    compat::add_once((found == ops.end() ? ops.front() : *found).rejected, {failure});
  }
}

// Fuses the junctions where that is faster or, without timing, moves fewer bytes. Returns the decisions.
std::vector<bool> choose_junctions(Session& session, const compat::Policy& policy, Lowered& lowered,
                                   JunctionFailures& failures) {
  const auto key = [](const Junction& junction) {
    std::string text = "junction";
    for (const core::Op& op : junction.apart) text += "; " + core::describe(op);
    return text;
  };
  std::vector<core::Op> open;
  Lowered all_fused = lowered;
  fuse_junctions(all_fused, [&](const Junction& junction) {
    if (session.load(key(junction), policy)) return true;
    open.insert(open.end(), junction.apart.begin(), junction.apart.end());
    open.insert(open.end(), junction.fused.begin(), junction.fused.end());
    return true;
  });
  session.prepare(open, policy);

  const auto cost = [&](const std::vector<core::Op>& ops, std::vector<CandidateReport>& failed) {
    double total = 0;
    for (const core::Op& op : ops) {
      const ChoicePtr choice = session.resolve(op, policy);
      compat::add_once(failed, choice->failures());
      if (!choice->found()) return HUGE_VAL;
      for (const compat::KernelPtr& kernel : choice->kernels())
        total += policy.tune ? kernel->microseconds : static_cast<double>(core::traffic(kernel->op));
    }
    return total;
  };
  std::vector<bool> decisions;
  fuse_junctions(lowered, [&](const Junction& junction) {
    std::optional<compat::Record> record = session.load(key(junction), policy);
    if (!record || record->schedule.size() != 1) {
      std::vector<CandidateReport> fused_failed, apart_failed;
      const bool fuse = cost(junction.fused, fused_failed) < cost(junction.apart, apart_failed);
      record = {.schedule = {fuse ? 1 : 0}, .rejected = fuse ? apart_failed : fused_failed};
      session.save(key(junction), policy, *record);
    }
    const bool fused = record->schedule[0] != 0;
    const std::string winner = core::describe((fused ? junction.fused : junction.apart).front());
    for (const CandidateReport& each : record->rejected) failures.emplace(winner, each);
    decisions.push_back(fused);
    return fused;
  });
  return decisions;
}

[[noreturn]] void fail_unsupported(const core::Step& step, const compat::Choice& choice) {
  std::string reasons;
  for (const CandidateReport& each : choice.rejected) {
    reasons += core::text(" ", each.backend, each.plan.empty() ? "" : " ", each.plan, " is ",
                          to_string(each.verdict), ": ", each.reason, ".");
  }
  core::fail(ErrorCode::kUnsupported, "No allowed backend has a right plan for layer ", step.layer, ", op ",
             core::describe(step.op), ".", reasons);
}

std::vector<core::Op> backend_ops(const core::Program& program) {
  std::vector<core::Op> ops;
  for (const core::Step& step : program.steps) {
    if (needs_backend(step.op)) ops.push_back(step.op);
  }
  return ops;
}

// `choices` has one entry for each of backend_ops.
void add_instructions(Planned& planned, const std::vector<ChoicePtr>& choices,
                      const compat::Platform& platform) {
  core::Program& program = planned.lowered.program;
  auto next = choices.begin();
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    const core::Step& step = program.steps[i];
    const ChoicePtr chosen = needs_backend(step.op) ? *next++ : built_in_choice(step.op, platform.device);
    const compat::Choice& choice = *chosen;
    if (!choice.found()) fail_unsupported(step, choice);
    compat::expand(choice, step, program.tensor_bytes, planned.instructions);
    planned.member_of_instruction.resize(planned.instructions.size(), planned.lowered.member_of_step[i]);
    const bool backward = i >= planned.lowered.forward_steps;
    if (!backward) planned.forward_instructions = planned.instructions.size();
    OpReport report{step.layer, core::describe(step.op), backward, {}, choice.all_rejected()};
    for (const compat::KernelPtr& kernel : choice.kernels())
      report.runs.push_back(kernel->report(Verdict::kChosen));
    planned.report.ops.push_back(std::move(report));
  }
}

struct PlanRequest {
  const core::LayerSpec& spec;
  const Settings& settings;
  std::string family;
  const Shape& input;
};

// Follows the precedent if there is one.
Planned plan_once(compat::Engine& engine, Session& session, const PlanRequest& request,
                  const Precedent* precedent) {
  const auto& [spec, settings, family, input] = request;
  const compat::Policy policy = engine.policy();
  Precedent own{family, input};

  // The CPU keeps the plain schedule: fusing gains it nothing, and other backends are measured against it.
  std::vector<Schedule> schedules = plain_schedules(spec, settings);
  std::vector<ChosenSchedule> chosen;
  if (precedent == nullptr && engine.platform.choice != BackendChoice::kReference) {
    chosen = search_schedules(session, policy, spec, input, settings);
  }
  Planned planned;
  for (const auto& [member, path] : core::flatten(spec)) {
    if (member->units.empty()) continue;
    const std::size_t i = own.schedules.size();
    if (precedent != nullptr) schedules[i].set_values(precedent->schedules[i]);
    if (!chosen.empty()) schedules[i] = chosen[i].schedule;
    own.schedules.push_back(schedules[i].values());
    planned.report.schedules.push_back({path, schedules[i].describe(*member)});
    if (!chosen.empty()) compat::add_once(planned.report.schedules.back().rejected, chosen[i].rejected);
  }

  planned.lowered = lower(spec, input, settings, schedules);
  // A replay holds one member's x and dy, and has to run what went wrong.
  const bool fuses = settings.mixed && engine.options.replay_directory.empty();
  JunctionFailures failures;
  if (fuses && precedent != nullptr) {
    auto next = precedent->junctions.begin();
    fuse_junctions(planned.lowered, [&](const Junction& /*junction*/) -> bool { return *next++; });
  } else if (fuses) {
    own.junctions = choose_junctions(session, policy, planned.lowered, failures);
  }
  const std::vector<core::Op> ops = backend_ops(planned.lowered.program);
  if (precedent != nullptr) {
    add_instructions(planned, session.follow(ops, precedent->choices, policy), engine.platform);
    return planned;
  }
  session.prepare(ops, policy);
  for (const core::Op& op : ops) own.choices.push_back(session.resolve(op, policy));
  add_instructions(planned, own.choices, engine.platform);
  add_to_report(failures, planned.report.ops);
  if (policy.tune) keep_as_precedent(engine, session, std::move(own));
  return planned;
}

// An empty batch needs no steps; but other ranks count on its exchanges, so a synchronized plan keeps them.
Planned plan_plainly(compat::Engine& engine, const core::LayerSpec& spec, const Shape& input,
                     const Settings& settings) {
  Planned planned{.lowered = lower(spec, input, settings, plain_schedules(spec, settings))};
  if (input[0] == 0 && !settings.synchronized) return planned;
  const compat::Policy policy = settings.plain ? compat::Policy{.compile = false} : engine.policy();
  Session session(engine.selector);
  std::vector<ChoicePtr> choices;
  for (const core::Op& op : backend_ops(planned.lowered.program))
    choices.push_back(session.resolve(op, policy));
  add_instructions(planned, choices, engine.platform);
  return planned;
}

}  // namespace

Planned plan_layer(compat::Engine& engine, const Layer& layer, const Shape& input, const Settings& settings,
                   bool retune) {
  if (input[0] == 0 || settings.plain) return plan_plainly(engine, layer.spec(), input, settings);
  Session session(engine.selector);
  const PlanRequest request{layer.spec(), settings, family_of(layer, settings), input};
  try {
    return plan_once(engine, session, request,
                     retune ? nullptr : nearest(engine.precedents, request.family, input));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported || !engine.policy().tune) throw;
  }
  // A schedule that was recorded, or tuned at another size, may need an op that has no right plan now.
  session.ignore_records();
  return plan_once(engine, session, request, nullptr);
}

}  // namespace twinfuse::layers
