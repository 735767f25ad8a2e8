// Selector::Session: a new batch or image size follows what was tuned for another.
#include <algorithm>

#include "compat/select/selector.hpp"
#include "ops/decompose.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;

// Nothing unless the precedent has a choice for each part. Its op may differ in slices or gates.
std::optional<core::Program> decomposed_like(const Op& op, const Choice& precedent) {
  std::optional<core::Program> program = core::decompose(op);
  return program && program->steps.size() == precedent.parts.size() ? program : std::nullopt;
}

// Pairs each kernel of `precedent` with its op at the new size.
void pair_kernels(const Op& op, const Choice& precedent, std::vector<std::pair<Op, const Kernel*>>& pairs) {
  if (precedent.kernel) {
    pairs.emplace_back(op, precedent.kernel.get());
  } else if (const auto program = decomposed_like(op, precedent)) {
    for (std::size_t i = 0; i < program->steps.size(); ++i)
      pair_kernels(program->steps[i].op, *precedent.parts[i], pairs);
  }
}

}  // namespace

// The precedent's own plan first if it is on offer at this size, then its backend's others.
std::vector<Entry*> Selector::Session::successors(const Op& op, const Kernel& precedent) {
  std::vector<Entry*> entries;
  for (Entry& entry : offers_.answer(*backends(precedent.backend).at(0), op).entries) {
    const core::Candidate& each = entry.candidate;
    if (each.tier == precedent.tier && (precedent.compiles || !each.compiles) &&
        (each.exact || !precedent.exact))
      entries.push_back(&entry);
  }
  std::stable_partition(entries.begin(), entries.end(),
                        [&](const Entry* entry) { return entry->candidate.name == precedent.name; });
  return entries;
}

std::vector<ChoicePtr> Selector::Session::follow(const std::vector<Op>& ops,
                                                 const std::vector<ChoicePtr>& precedents,
                                                 const Policy& policy) {
  std::vector<std::pair<Op, const Kernel*>> pairs;
  std::map<std::string, ChoicePtr> distinct;
  std::vector<ChoicePtr*> places;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const auto [place, fresh] = distinct.try_emplace(core::describe(ops[i]));
    if (fresh) pair_kernels(ops[i], *precedents[i], pairs);
    places.push_back(&place->second);
  }
  std::vector<Offers::Question> questions;
  questions.reserve(pairs.size());
  for (const auto& [op, kernel] : pairs) questions.push_back({backends(kernel->backend).at(0), op});
  offers_.ask(questions);
  std::vector<Entry*> likely;
  for (const auto& [op, kernel] : pairs) {
    const std::vector<Entry*> entries = successors(op, *kernel);
    if (!entries.empty()) likely.push_back(entries.front());
  }
  offers_.build(likely);

  std::vector<ChoicePtr> choices;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    if (!*places[i]) *places[i] = follow(ops[i], *precedents[i], policy);
    choices.push_back(*places[i]);
  }
  return choices;
}

ChoicePtr Selector::Session::follow(const Op& op, const Choice& precedent, const Policy& policy) {
  const std::string subject = core::describe(op), key = "following " + cache_key(subject, policy);
  for (const std::string& known : {cache_key(subject, policy), key}) {
    if (ChoicePtr choice = selector_.cached(known)) return choice;
  }
  Choice choice{op};
  if (precedent.kernel) {
    contend(choice, successors(op, *precedent.kernel), false, precedent.kernel.get());
  } else if (auto program = decomposed_like(op, precedent)) {
    choice.decomposition = std::move(*program);
    for (const core::Step& step : choice.decomposition.steps) {
      choice.parts.push_back(follow(step.op, *precedent.parts[choice.parts.size()], policy));
    }
    if (!std::ranges::all_of(choice.parts, &Choice::found)) choice.parts.clear();
  }
  if (!choice.found()) choice = with_rejected(*resolve_cheaply(op, policy.own), choice.rejected);
  auto result = std::make_shared<const Choice>(std::move(choice));
  selector_.remember(key, result);
  return result;
}

}  // namespace twinfuse::compat
