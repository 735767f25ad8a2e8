#include "compat/selector.hpp"

#include <algorithm>

#include "core/decompose.hpp"
#include "core/text.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;
using core::Tier;

// A workspace beyond this and twice the op's own tensors is not worth any speed.
constexpr std::size_t kFreeWorkspace = std::size_t{256} << 20;

// Ops always get 16-byte aligned pointers, so alignment needs no place here.
std::string cache_key(const std::string& subject, const Policy& policy) {
  return core::text(policy.own.empty() ? "auto" : policy.own, policy.tune ? " tuned: " : ": ", subject);
}

std::string ban_key(const Kernel& kernel) {
  return core::text(core::describe(kernel.op), "\n", kernel.backend, "\n", kernel.name);
}

Kernel kernel_of(const Entry& entry, const Op& op) {
  return {op,
          entry.built ? entry.built->plan : nullptr,
          std::string(entry.backend->name()),
          entry.candidate.name,
          entry.candidate.tier,
          entry.microseconds};
}

Choice with_rejected(Choice choice, const std::vector<CandidateReport>& earlier) {
  choice.rejected.insert(choice.rejected.begin(), earlier.begin(), earlier.end());
  return choice;
}

}  // namespace

Selector::Selector(const Platform& platform, const ContextOptions& options, std::size_t capacity)
    : platform_(platform),
      options_(options),
      store_(options.cache_directory, platform.description()),
      capacity_(capacity) {}

void Selector::ban(const Kernel& kernel) {
  const std::scoped_lock lock(planning_, banning_);
  banned_.insert(ban_key(kernel));
  recent_.clear();
  by_key_.clear();
}

bool Selector::is_banned(const Kernel& kernel) const {
  const std::lock_guard lock(banning_);
  return !banned_.empty() && banned_.contains(ban_key(kernel));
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
  return policy.tune ? selector_.store_.load(cache_key(key, policy)) : std::nullopt;
}

void Selector::Session::save(const std::string& key, const Policy& policy, const Record& record) {
  // A decision made while memory was short may have missed the best plan.
  if (!policy.tune || short_of_memory_ || selector_.store_.save(cache_key(key, policy), record)) return;
  if (!std::exchange(selector_.warned_of_store_, true) && selector_.options_.log) {
    selector_.options_.log(LogLevel::kWarning,
                           core::text("The plan cache in ", selector_.store_.directory().string(),
                                      " cannot be written, so each start will tune again."));
  }
}

void Selector::Session::prepare(const std::vector<Op>& ops, const Policy& policy) {
  std::vector<Offers::Question> questions;
  std::vector<std::optional<Record>> records;
  std::set<std::string> seen;
  const bool exhaustive = policy.tune && policy.own.empty();
  std::vector<Op> parts;
  for (const Op& op : ops) {
    const std::string subject = core::describe(op);
    if (!seen.insert(subject).second || selector_.cached(cache_key(subject, policy))) continue;
    const std::optional<Record> record = load(subject, policy);
    const bool splits = record ? record->backend.empty() : exhaustive;
    if (const auto program = core::decompose(op); program && splits) {
      for (const core::Step& step : program->steps) parts.push_back(step.op);
    }
    if (record && splits) continue;
    for (const core::Backend* backend : backends(record ? record->backend : policy.own)) {
      questions.push_back({backend, op});
      records.push_back(record);
      if (!policy.tune) break;
    }
  }
  offers_.ask(questions);
  std::vector<Entry*> wanted;
  for (std::size_t i = 0; i < questions.size(); ++i) {
    const std::optional<Record>& record = records[i];
    for (Entry& entry : offers_.answer(*questions[i].backend, questions[i].op).entries) {
      if (record ? entry.candidate.name != record->plan : entry.candidate.tier == Tier::kLastResort) continue;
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
  ChoicePtr choice = recall(op, policy);
  if (!choice) {
    choice = std::make_shared<Choice>(policy.own.empty() ? mix(op, policy) : prefer_own(op, policy));
    if (!choice->found() && short_of_memory_) {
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

Choice Selector::Session::mix(const Op& op, const Policy& policy) {
  Choice whole{op};
  if (compete(whole, backends(""), {Tier::kFused, Tier::kUnfused}, policy.tune) && !policy.tune) return whole;
  Choice split = decomposed(op, policy);
  if (split.found() && (!whole.found() || split.microseconds() < whole.microseconds())) {
    if (whole.found()) whole.rejected.push_back(whole.kernel->report(Verdict::kSlower));
    return with_rejected(std::move(split), whole.rejected);
  }
  if (split.found()) {
    whole.rejected.push_back(
        {core::describe(op), "", "its decomposition", Verdict::kSlower, "", split.microseconds()});
  }
  if (whole.found() || compete(whole, backends(""), {Tier::kLastResort}, policy.tune)) return whole;
  return with_rejected(std::move(split), whole.rejected);
}

Choice Selector::Session::prefer_own(const Op& op, const Policy& policy) {
  const Backends own = backends(policy.own);
  Choice whole{op};
  if (compete(whole, own, {Tier::kFused}, policy.tune) || compete(whole, own, {Tier::kUnfused}, policy.tune))
    return whole;
  Choice split = decomposed(op, policy);
  if (!split.kernel_of(policy.own) && (compete(whole, own, {Tier::kLastResort}, policy.tune) ||
                                       compete(whole, backends(kHelper), {Tier::kFused}, policy.tune))) {
    return whole;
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

bool Selector::Session::compete(Choice& choice, const Backends& from, Tiers tiers, bool tune) {
  std::vector<Entry*> entries;
  for (const core::Backend* backend : from) {
    Answer& answer = offers_.answer(*backend, choice.op);
    if (!answer.refusal.empty() && *tiers.begin() == Tier::kFused) {
      choice.rejected.push_back(
          {core::describe(choice.op), std::string(backend->name()), "", Verdict::kRefused, answer.refusal});
    }
    for (Entry& entry : answer.entries) {
      if (std::ranges::count(tiers, entry.candidate.tier) > 0) entries.push_back(&entry);
    }
    // Without timing, a later backend need not even be asked.
    if (!tune && contend(choice, std::exchange(entries, {}), false)) return true;
  }
  return contend(choice, std::move(entries), tune);
}

// Times first and then admits from the fastest down: the same winner as the other way round, for less work.
bool Selector::Session::contend(Choice& choice, std::vector<Entry*> entries, bool tune) {
  if (entries.empty()) return false;
  const Op& op = choice.op;
  const auto reject = [&](const Entry* entry, Verdict verdict, const std::string& reason) {
    choice.rejected.push_back(kernel_of(*entry, op).report(verdict, reason));
    return true;
  };
  std::erase_if(entries, [&](const Entry* entry) {
    return selector_.is_banned(kernel_of(*entry, op)) &&
           reject(entry, Verdict::kBanned, "a check found it wrong");
  });
  Trial trial(selector_.platform_, memory_, op, selector_.options_.deterministic);
  if (tune) {
    offers_.build(entries);
    for (Entry* entry : entries) {
      if (entry->microseconds > 0) continue;
      attempt(*entry, op, [&](const core::Plan& plan) { entry->microseconds = trial.microseconds(plan); });
    }
    std::ranges::stable_sort(entries, {}, &Entry::microseconds);
  }
  for (Entry* entry : entries) {
    if (choice.kernel && !tune) break;
    const bool runs = attempt(*entry, op, [&](const core::Plan& plan) {
      if (!choice.kernel && !entry->fault) entry->fault = trial.admit(plan);
    });
    if (!runs) {
      reject(entry, Verdict::kRefused, entry->built.value_or(core::Built{}).refusal);
    } else if (const std::string fault = entry->fault.value_or(""); !fault.empty()) {
      reject(entry, Verdict::kWrong, fault);
    } else if (choice.kernel) {
      reject(entry, Verdict::kSlower, "");
    } else {
      choice.kernel = std::make_shared<Kernel>(kernel_of(*entry, op));
    }
  }
  return choice.kernel != nullptr;
}

// Builds the entry if need be and hands its plan to `action`. A plan can build and still fail to run.
bool Selector::Session::attempt(Entry& entry, const Op& op,
                                const std::function<void(const core::Plan&)>& action) {
  if (!entry.built) entry.built = entry.candidate.build();
  core::Built& built = *entry.built;
  if (built.plan && built.plan->workspace_bytes() > kFreeWorkspace + 2 * core::traffic(op)) {
    built = {.refusal = core::text("it wants a workspace of ", built.plan->workspace_bytes(), " bytes")};
  }
  if (!built.plan) return false;
  try {
    action(*built.plan);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice && error.code() != ErrorCode::kOutOfMemory) throw;
    short_of_memory_ |= error.code() == ErrorCode::kOutOfMemory;
    built = {.refusal = error.what()};
  }
  try {
    core::Device& device = *selector_.platform_.device;
    device.synchronize(device.own_stream());
  } catch (const Error& error) {
    core::fail(ErrorCode::kDevice, "The ", entry.backend->name(), " plan ", entry.candidate.name, " for ",
               core::describe(op), " left the GPU unusable. ", error.what());
  }
  return false;
}

}  // namespace twinfuse::compat
