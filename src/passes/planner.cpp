#include "passes/planner.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.hpp"
#include "network/shapes.hpp"
#include "ops/op_name.hpp"
#include "passes/exchange.hpp"
#include "passes/search.hpp"

namespace twinfuse::layers {
namespace {

using compat::ChoicePtr;
using compat::Precedent;
using Session = compat::Selector::Session;

constexpr std::size_t kKeptPrecedents = 256;

// Layers of one family have the same ops at every size. A factor has the shape of a one-pixel image too.
std::string family_of(const Layer& layer, const Shape& input, const Settings& settings) {
  std::string factors;
  const std::vector<Shape> shapes = core::shapes(layer.network(), input, settings.synchronized);
  for (const core::Node& node : layer.network().nodes()) {
    if (std::holds_alternative<core::Multiply>(node.primitive))
      factors += shapes[node.inputs[0]] == shapes[node.inputs[1]] ? 'e' : 'i';
  }
  return core::text(factors, to_string(Spec{layer, {.dtype = settings.dtype}, settings.tf32}), " ",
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

[[noreturn]] void fail_unsupported(const core::Step& step, const compat::Choice& choice) {
  std::string reasons;
  for (const CandidateReport& each : choice.rejected) {
    reasons += core::text(" ", each.backend, each.plan.empty() ? "" : " ", each.plan, " is ",
                          to_string(each.verdict), ": ", each.reason, ".");
  }
  core::fail(ErrorCode::kUnsupported, "No allowed backend has a right plan for layer ", step.layer, ", op ",
             core::describe(step.op), ".", reasons);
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
  const core::Network& network;
  const Settings& settings;
  std::string family;
  const Shape& input;
  bool spoils_moments;  // A planted fault does that after their kernel, and so before their finalize.
};

Chosen follow(const Precedent& precedent, const PlanRequest& request) {
  Chosen chosen{plain_forms(request.network, request.settings), precedent.fusions};
  for (std::size_t i = 0; i < chosen.forms.size(); ++i) chosen.forms[i].set_values(precedent.forms[i]);
  return chosen;
}

// Lowers the network as chosen, and reports each block that has a batch norm.
Planned apply(const Chosen& chosen, const PlanRequest& request, Reach reach) {
  const core::Network& network = request.network;
  Planned planned{.lowered = lower(network, request.input, request.settings, chosen.forms)};
  std::vector<std::vector<CandidateReport>> rejected = chosen.rejected_forms;
  rejected.resize(chosen.forms.size());
  std::map<std::string, std::string> notes;
  FusionNames names;
  fuse(planned.lowered, reach, [&](const Fusion& fusion) {
    const std::string name = names.next(fusion);
    if (const auto lost = chosen.rejected_fusions.find(name); lost != chosen.rejected_fusions.end())
      compat::add_once(rejected[fusion.member], lost->second);
    const auto finalizes = [](const core::Op& op) { return op.attached.finalize; };
    const bool fused = chosen.fusions.contains(name) &&
                       !(request.spoils_moments && std::ranges::any_of(fusion.fused, finalizes));
    if (fused) notes[fusion.layer] += core::text(", ", fusion.rule);
    return fused;
  });
  for (std::size_t i = 0; i < chosen.forms.size(); ++i) {
    const core::Block& block = network.blocks()[i];
    if (!planned.lowered.members[i].has_batch_norm) continue;
    planned.report.schedules.push_back(
        {network.label(block), chosen.forms[i].describe(network, block, notes)});
    compat::add_once(planned.report.schedules.back().rejected, rejected[i]);
  }
  return planned;
}

// A choice for each op, which is empty where the precedent has none. A rule may fit at one size only, as
// where a pool's padding depends on that.
std::vector<ChoicePtr> aligned(const std::vector<core::Op>& ops, const std::vector<ChoicePtr>& choices) {
  constexpr std::ptrdiff_t kFarthest = 4;
  const auto kind_of = [](const core::Op& op) { return core::short_name(core::describe(op)); };
  std::vector<ChoicePtr> result;
  for (auto next = choices.begin(); const core::Op& op : ops) {
    const auto end = next + std::min(kFarthest, choices.end() - next);
    const auto found =
        std::ranges::find(next, end, kind_of(op), [&](const ChoicePtr& each) { return kind_of(each->op); });
    result.push_back(found != end ? *found : std::make_shared<compat::Choice>(compat::Choice{op}));
    if (found != end) next = found + 1;
  }
  return result;
}

Reach reach_of(const compat::Engine& engine, const Settings& settings) {
  // A replay holds one member's x and dy, and has to run what went wrong.
  if (!engine.options.replay_directory.empty()) return Reach::kNone;
  if (settings.mixed) return Reach::kAll;
  return engine.platform.choice == BackendChoice::kGraph ? Reach::kMasks : Reach::kNone;
}

// Follows the precedent if there is one.
Planned plan_once(compat::Engine& engine, Session& session, const PlanRequest& request,
                  const Precedent* precedent) {
  const auto& [network, settings, family, input, spoils_moments] = request;
  const compat::Policy policy = engine.policy();
  const Reach reach = reach_of(engine, settings);
  if (precedent != nullptr) {
    Planned planned = apply(follow(*precedent, request), request, reach);
    const std::vector<core::Op> ops = backend_ops(planned.lowered.program);
    add_instructions(planned, session.follow(ops, aligned(ops, precedent->choices), policy), engine.platform);
    return planned;
  }
  // The CPU keeps the plain schedule: fusing gains it nothing, and other backends are measured against it.
  const Chosen chosen = engine.platform.choice == BackendChoice::kReference
                            ? Chosen{plain_forms(network, settings)}
                            : search(session, policy, network, input, settings, reach);
  Planned planned = apply(chosen, request, reach);
  Precedent own{family, input, {}, chosen.fusions};
  for (const Forms& each : chosen.forms) own.forms.push_back(each.values());
  const std::vector<core::Op> ops = backend_ops(planned.lowered.program);
  session.prepare(ops, policy);
  for (const core::Op& op : ops) own.choices.push_back(session.resolve(op, policy));
  add_instructions(planned, own.choices, engine.platform);
  if (policy.tune) keep_as_precedent(engine, session, std::move(own));
  return planned;
}

// An empty batch needs no steps; but other ranks count on its exchanges, so a synchronized plan keeps them.
Planned plan_plainly(compat::Engine& engine, const core::Network& network, const Shape& input,
                     const Settings& settings) {
  Planned planned{.lowered = lower(network, input, settings, plain_forms(network, settings))};
  if (input[0] == 0 && !settings.synchronized) return planned;
  Session session(engine.selector);
  std::vector<ChoicePtr> choices;
  for (const core::Op& op : backend_ops(planned.lowered.program))
    choices.push_back(settings.plain ? session.resolve_cheaply(op) : session.resolve(op, engine.policy()));
  add_instructions(planned, choices, engine.platform);
  return planned;
}

}  // namespace

Planned plan_layer(compat::Engine& engine, const Layer& layer, const core::Network& network,
                   const Shape& input, const Settings& settings, bool retune) {
  if (input[0] == 0 || settings.plain) return plan_plainly(engine, network, input, settings);
  Session session(engine.selector);
  const PlanRequest request{network, settings, family_of(layer, input, settings), input,
                            engine.options.fault.kind == PlantedFault::Kind::kUnroundedStatistics};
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
