#include "compat/select/offers.hpp"

#include <algorithm>

#include "reference/parallel.hpp"

namespace twinfuse::compat {

Kernel Entry::kernel(const core::Op& op) const {
  return {op,
          built ? built->plan : nullptr,
          std::string(backend->name()),
          candidate.name,
          candidate.tier,
          microseconds,
          candidate.compiles,
          candidate.exact};
}

void Offers::ask(const std::vector<Question>& questions) {
  std::map<std::pair<const core::Backend*, std::string>, Answer> fresh;
  std::vector<std::pair<const Question*, Answer*>> open;
  for (const Question& question : questions) {
    const std::pair key{question.backend, core::describe(question.op)};
    if (!answers_.contains(key) && !fresh.contains(key)) open.emplace_back(&question, &fresh[key]);
  }
  reference::parallel_for(std::ssize(open), [&](std::int64_t i) {
    const core::Device::Scope scope(*platform_.device);
    const auto [question, result] = open[i];
    core::Offer offer = question->backend->offer(question->op, deterministic_);
    result->refusal = std::move(offer.refusal);
    result->warning = std::move(offer.warning);
    for (core::Candidate& candidate : offer.candidates)
      result->entries.push_back({question->backend, std::move(candidate)});
  });
  answers_.merge(fresh);
}

void Offers::build(std::vector<Entry*> entries) {
  std::erase_if(entries, [](const Entry* entry) { return entry->built.has_value(); });
  std::ranges::sort(entries);
  entries.erase(std::unique(entries.begin(), entries.end()), entries.end());
  reference::parallel_for(std::ssize(entries), [&](std::int64_t i) {
    const core::Device::Scope scope(*platform_.device);
    entries[i]->built = entries[i]->candidate.build();
  });
}

Answer& Offers::answer(const core::Backend& backend, const core::Op& op) {
  ask({{&backend, op}});
  return answers_.at({&backend, core::describe(op)});
}

}  // namespace twinfuse::compat
