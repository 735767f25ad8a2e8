#include "compat/select/selector.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/decompose.hpp"
#include "ops/group.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;
using core::Tier;

// Of an op's own kernel and its decomposition, which may not have been found.
Choice faster(Choice whole, Choice split) {
  if (split.found() && split.microseconds() < whole.microseconds()) {
    whole.rejected.push_back(whole.kernel->report(Verdict::kSlower));
    return with_rejected(std::move(split), whole.rejected);
  }
  if (split.found()) {
    whole.rejected.push_back(
        {core::describe(whole.op), "", "its decomposition", Verdict::kSlower, "", split.microseconds()});
  }
  return with_rejected(std::move(whole), split.failures());
}

}  // namespace

Selector::Selector(const Platform& platform, const ContextOptions& options, std::size_t capacity)
    : platform_(platform),
      options_(options),
      store_(options.cache_directory, platform.description()),
      capacity_(capacity) {}

// Ops always get 16-byte aligned pointers, so alignment needs no place here.
std::string Selector::cache_key(const std::string& subject, const Policy& policy) {
  return (policy.own.empty() ? "auto" : policy.own) + (policy.tune ? " tuned" : "") +
         (policy.compile ? ": " : " precompiled: ") + subject;
}

// It is the same kernel with a finalize attached.
std::string Selector::kernel_key(const Kernel& kernel) {
  return core::describe(core::without(kernel.op, core::Role::kFinalize)) + " on " + kernel.backend + " " +
         kernel.name;
}

void Selector::warn_once(const std::string& message) {
  if (options_.log && !message.empty() && warned_.insert(message).second)
    options_.log(LogLevel::kWarning, message);
}

void Selector::ban(const Kernel& kernel) {
  const std::scoped_lock lock(planning_, banning_);
  banned_.insert(kernel_key(kernel));
  recent_.clear();
  by_key_.clear();
}

bool Selector::is_banned(const Kernel& kernel) const {
  const std::lock_guard lock(banning_);
  return !banned_.empty() && banned_.contains(kernel_key(kernel));
}

bool Selector::has_bans() const {
  const std::lock_guard lock(banning_);
  return !banned_.empty();
}

ChoicePtr Selector::cached(const std::string& key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found->second);
  return found->second->second;
}

// Plans share what they run, so forgetting a choice frees nothing that is in use.
void Selector::remember(const std::string& key, const ChoicePtr& choice) {
  recent_.emplace_front(key, choice);
  by_key_[key] = recent_.begin();
  if (recent_.size() <= capacity_) return;
  by_key_.erase(recent_.back().first);
  recent_.pop_back();
}

Selector::Session::Session(Selector& selector)
    : selector_(selector),
      lock_(selector.planning_),
      scope_(*selector.platform_.device),
      offers_(selector.platform_, selector.options_.deterministic),
      memory_(selector.platform_) {}

Selector::Session::Backends Selector::Session::backends(std::string_view name) const {
  Backends found;
  for (const auto& backend : selector_.platform_.backends) {
    if (name.empty() || backend->name() == name) found.push_back(backend.get());
  }
  return found;
}

std::optional<Record> Selector::Session::load(const std::string& key, const Policy& policy) const {
  return policy.tune && !ignores_records_ ? selector_.store_.load(cache_key(key, policy)) : std::nullopt;
}

void Selector::Session::save(const std::string& key, const Policy& policy, const Record& record) {
  // A decision made while memory was short, or under a ban, may have missed the best plan.
  if (!policy.tune || shortages_ > 0 || selector_.has_bans()) return;
  if (selector_.store_.save(cache_key(key, policy), record)) return;
  selector_.warn_once(core::text("The plan cache in ", selector_.store_.directory().string(),
                                 " cannot be written, so each start will tune again."));
}

void Selector::Session::prepare(const std::vector<Op>& ops, const Policy& policy) {
  std::vector<Offers::Question> questions;
  std::vector<std::optional<Record>> records;
  std::set<std::string> seen;
  std::vector<Op> parts;
  for (const Op& op : ops) {
    const std::string subject = core::describe(op);
    if (!seen.insert(subject).second || selector_.cached(cache_key(subject, policy))) continue;
    const std::optional<Record> record = load(subject, policy);
    const bool splits = record ? record->backend.empty() : policy.times_parts();
    if (const auto program = core::decompose(op); program && splits) {
      for (const core::Step& step : program->steps) parts.push_back(step.op);
    }
    if (record && splits) continue;
    for (const core::Backend* backend : backends(record ? record->backend : policy.own)) {
      if (!record && !may_ask(*backend, op, policy)) continue;
      questions.push_back({backend, op});
      records.push_back(record);
      if (!policy.tune && !policy.forecast) break;
    }
  }
  offers_.ask(questions);
  if (policy.forecast) return;
  std::vector<Entry*> wanted;
  for (std::size_t i = 0; i < questions.size(); ++i) {
    const std::optional<Record>& record = records[i];
    for (Entry& entry : offers_.answer(*questions[i].backend, questions[i].op).entries) {
      if (record ? entry.candidate.name != record->plan : entry.candidate.tier == Tier::kLastResort) continue;
      if (!record && !may_try(entry, questions[i].op, policy)) continue;
      wanted.push_back(&entry);
      if (!policy.tune) break;
    }
  }
  offers_.build(wanted);
  if (!parts.empty()) prepare(parts, policy);
}

ChoicePtr Selector::Session::resolve(const Op& op, const Policy& policy) {
  const std::string subject = core::describe(op), key = cache_key(subject, policy);
  if (ChoicePtr choice = selector_.cached(key)) return choice;
  if (policy.forecast)
    return std::make_shared<Choice>(policy.own.empty() ? mix(op, policy) : prefer_own(op, policy));
  ChoicePtr choice = recall(op, policy);
  if (!choice) {
    const int shortages_before = shortages_;
    choice = std::make_shared<Choice>(policy.own.empty() ? mix(op, policy) : prefer_own(op, policy));
    if (!choice->found() && shortages_ > shortages_before) {
      core::fail(ErrorCode::kOutOfMemory, "No plan for ", subject,
                 " fits in the free memory; its tensors take ", core::traffic(op),
                 " bytes. Use a smaller batch.");
    }
    Record record{.microseconds = choice->microseconds(), .rejected = choice->rejected};
    if (choice->kernel) {
      record.backend = choice->kernel->backend;
      record.plan = choice->kernel->name;
    }
    if (choice->found()) save(subject, policy, record);
  }
  selector_.remember(key, choice);
  return choice;
}

ChoicePtr Selector::Session::resolve_cheaply(const Op& op, const std::string& own) {
  ChoicePtr precompiled = resolve(op, {.own = own, .compile = false});
  if (precompiled->found()) return precompiled;
  return std::make_shared<Choice>(with_rejected(*resolve(op, {.own = own}), precompiled->rejected));
}

// A recorded winner is not timed again, but it is admitted again.
ChoicePtr Selector::Session::recall(const Op& op, const Policy& policy) {
  const std::optional<Record> record = load(core::describe(op), policy);
  if (!record) return nullptr;
  Choice choice{op};
  if (record->backend.empty()) {
    choice = decomposed(op, policy);
  } else if (policy.own.empty() || record->backend == policy.own || record->backend == kHelper) {
    for (const core::Backend* backend : backends(record->backend)) {
      for (Entry& entry : offers_.answer(*backend, op).entries) {
        if (entry.candidate.name != record->plan) continue;
        entry.microseconds = record->microseconds;
        contend(choice, {&entry}, false);
      }
    }
  }
  choice.rejected = record->rejected;
  return choice.found() ? std::make_shared<Choice>(std::move(choice)) : nullptr;
}

// What finalizing adds to a kernel's time is less than the noise in that. So the plan that wins without it
// takes it on, if it can.
Choice Selector::Session::finalizing(const Op& op, const Policy& policy) {
  Choice split = decomposed(op, policy);
  const KernelPtr winner = split.found() ? split.parts.front()->kernel : nullptr;
  if (!winner) return split;
  Choice whole{.op = op, .rejected = split.parts.front()->rejected};
  for (Entry& entry : offers_.answer(*backends(winner->backend).at(0), op).entries) {
    if (entry.candidate.name != winner->name) continue;
    entry.microseconds = winner->microseconds;
    if (contend(whole, {&entry}, false)) return whole;
  }
  return with_rejected(std::move(split), whole.failures());
}

Choice Selector::Session::mix(const Op& op, const Policy& policy) {
  if (op.attached.finalize && policy.tune) return finalizing(op, policy);
  Choice whole{op};
  const auto compete_all = [&] {
    return compete(whole, backends(""), {Tier::kFused, Tier::kUnfused}, policy);
  };
  const bool had_own_kernel = op.is_convolution() && has_own_kernel(op);
  if (!compete_all() && had_own_kernel && !has_own_kernel(op)) {
    whole.rejected.clear();  // Ours failed admission, so what compiles gets its turn. All report again.
    compete_all();
  }
  if (whole.found() && !policy.tune) return whole;
  Choice split = decomposed(op, policy);
  if (whole.found()) return faster(std::move(whole), std::move(split));
  if (!split.found() && compete(whole, backends(""), {Tier::kLastResort}, policy))
    return with_rejected(std::move(whole), split.failures());
  return with_rejected(std::move(split), whole.rejected);
}

Choice Selector::Session::prefer_own(const Op& op, const Policy& policy) {
  const Backends own = backends(policy.own);
  Choice whole{op};
  if (compete(whole, own, {Tier::kFused}, policy) || compete(whole, own, {Tier::kUnfused}, policy)) {
    Choice split = policy.times_parts() ? decomposed(op, policy) : Choice{op};
    return split.kernel_of(policy.own) ? faster(std::move(whole), std::move(split)) : whole;
  }
  // In parts, the helper would find the maxima to get their positions, and cuDNN would find them again.
  const bool parts_repeat = op.kind == core::OpKind::kMaxPool && op == op.bare() && policy.times_parts();
  if (parts_repeat && compete(whole, backends(kHelper), {Tier::kFused}, policy)) return whole;
  Choice split = decomposed(op, policy);
  if (!split.kernel_of(policy.own) && (compete(whole, own, {Tier::kLastResort}, policy) ||
                                       compete(whole, backends(kHelper), {Tier::kFused}, policy) ||
                                       compete(whole, backends(kHelper), {Tier::kLastResort}, policy))) {
    return with_rejected(std::move(whole), split.failures());
  }
  return with_rejected(std::move(split), whole.rejected);
}

Choice Selector::Session::decomposed(const Op& op, const Policy& policy) {
  std::optional<core::Program> program = core::decompose(op);
  if (!program) return {op};
  Choice choice{.op = op, .decomposition = std::move(*program)};
  for (const core::Step& step : choice.decomposition.steps) {
    ChoicePtr part = resolve(step.op, policy);
    if (!part->found()) return {.op = op, .rejected = part->rejected};
    choice.parts.push_back(std::move(part));
  }
  return choice;
}

}  // namespace twinfuse::compat
