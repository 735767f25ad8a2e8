// Selector::Session: the candidates for one op compete.
#include <algorithm>

#include "base/text.hpp"
#include "compat/select/selector.hpp"
#include "ops/group.hpp"
#include "ops/op_name.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;

// A workspace beyond this and twice the op's own tensors is not worth any speed.
constexpr std::size_t kFreeWorkspace = std::size_t{256} << 20;

// A convolution with fewer flops takes hardly longer than its launch.
constexpr double kTinyFlops = 2e8;
// On a larger tensor a norm engine makes the same passes over memory as our kernels.
constexpr std::size_t kOnChipBytes = std::size_t{64} << 20;

// A candidate's name up to the first comma, after which come its settings.
std::string_view engine_of(std::string_view name) { return name.substr(0, name.find(',')); }

Scrutiny scrutiny_of(const Entry& entry, const Kernel* precedent) {
  if (precedent == nullptr) return Scrutiny::kFull;
  return engine_of(entry.candidate.name) == engine_of(precedent->name) ? Scrutiny::kFamiliar
                                                                       : Scrutiny::kBrief;
}

// An engine that has crashed is ruled out with all its settings, and at every shape.
std::string fatal_key(const Kernel& kernel) {
  return core::text(
      "fatal: ", core::short_name(core::describe(core::without(kernel.op, core::Role::kFinalize))), " on ",
      kernel.backend, " ", engine_of(kernel.name));
}

bool known_bad(const Entry& entry) {
  return (entry.built && !entry.built->plan) || !entry.fault.value_or("").empty();
}

}  // namespace

// Compiling is most of a cold start. Among all backends it is kept for the ops that it can make faster.
bool Selector::Session::may_compile(const Op& op, const Policy& policy) {
  if (!policy.compile || !policy.own.empty()) return policy.compile;
  if (op.is_memory_bound()) return false;
  if (!op.is_convolution())
    return static_cast<std::size_t>(op.shape.rows() * op.shape.c) * size_of(op.dtype) < kOnChipBytes;
  if (op != op.bare() && core::flops(op) < kTinyFlops) return false;
  return !has_own_kernel(op);
}

bool Selector::Session::has_own_kernel(const Op& op) {
  const auto is_usable = [&](const Entry& entry) {
    return entry.candidate.tier == core::Tier::kFused && !known_bad(entry) &&
           !selector_.is_banned(entry.kernel(op));
  };
  return std::ranges::any_of(backends(kHelper), [&](const core::Backend* helper) {
    return std::ranges::any_of(offers_.answer(*helper, op).entries, is_usable);
  });
}

bool Selector::Session::may_ask(const core::Backend& backend, const Op& op, const Policy& policy) {
  return !policy.own.empty() || !backend.compiles_to_offer(op) || !has_own_kernel(op);
}

bool Selector::Session::may_try(const Entry& entry, const Op& op, const Policy& policy) {
  if (policy.own.empty() && !entry.candidate.exact) return false;
  // Our direct convolution is far slower than compiling one of cuDNN's.
  if (!policy.compile && entry.backend->name() == kHelper && entry.candidate.tier == core::Tier::kLastResort)
    return false;
  return !entry.candidate.compiles || may_compile(op, policy);
}

std::string Selector::Session::prohibition(const Kernel& kernel) const {
  if (selector_.is_banned(kernel)) return "a check found it wrong";
  return selector_.store_.load(fatal_key(kernel)) ? "its engine once left the GPU unusable" : "";
}

bool Selector::Session::compete(Choice& choice, const Backends& from, Tiers tiers, const Policy& policy) {
  std::vector<Entry*> entries;
  for (const core::Backend* backend : from) {
    if (!may_ask(*backend, choice.op, policy)) continue;
    Answer& answer = offers_.answer(*backend, choice.op);
    selector_.warn_once(answer.warning);
    if (!answer.refusal.empty() && *tiers.begin() == core::Tier::kFused) {
      choice.rejected.push_back(
          {core::describe(choice.op), std::string(backend->name()), "", Verdict::kRefused, answer.refusal});
    }
    for (Entry& entry : answer.entries) {
      if (std::ranges::count(tiers, entry.candidate.tier) == 0 || !may_try(entry, choice.op, policy))
        continue;
      if (!policy.forecast) {
        entries.push_back(&entry);
      } else if (!known_bad(entry)) {
        choice.kernel = std::make_shared<Kernel>(entry.kernel(choice.op));
        return true;
      }
    }
    // Without timing, a later backend need not even be asked.
    if (!policy.tune && contend(choice, std::exchange(entries, {}), false)) return true;
  }
  return contend(choice, std::move(entries), policy.tune);
}

// Times first and then admits from the fastest down: the same winner as the other way round, for less work.
bool Selector::Session::contend(Choice& choice, std::vector<Entry*> entries, bool tune,
                                const Kernel* precedent) {
  if (entries.empty()) return false;
  const Op& op = choice.op;
  const auto reject = [&](const Entry* entry, Verdict verdict, const std::string& reason) {
    choice.rejected.push_back(entry->kernel(op).report(verdict, reason));
  };
  const auto prohibited = [&](const Entry* entry) {
    const std::string reason = prohibition(entry->kernel(op));
    if (!reason.empty()) reject(entry, Verdict::kBanned, reason);
    return !reason.empty();
  };
  Trial trial(selector_.platform_, memory_, op, selector_.options_.deterministic);
  if (tune) {
    std::erase_if(entries, prohibited);
    offers_.build(entries);
    for (Entry* entry : entries) {
      if (entry->microseconds > 0) continue;
      attempt(*entry, op, [&](const core::Plan& plan) { entry->microseconds = trial.microseconds(plan); });
    }
    std::ranges::stable_sort(entries, {}, &Entry::microseconds);
  }
  for (Entry* entry : entries) {
    if (!tune && choice.kernel) break;
    if (!tune && prohibited(entry)) continue;
    const bool runs = attempt(*entry, op, [&](const core::Plan& plan) {
      if (!choice.kernel && !entry->fault)
        entry->fault = trial.admit(plan, entry->candidate.exact, scrutiny_of(*entry, precedent));
    });
    if (!runs) {
      reject(entry, Verdict::kRefused, entry->built.value_or(core::Built{}).refusal);
    } else if (const std::string fault = entry->fault.value_or(""); !fault.empty()) {
      reject(entry, Verdict::kWrong, fault);
    } else if (choice.kernel) {
      reject(entry, Verdict::kSlower, "");
    } else {
      choice.kernel = std::make_shared<Kernel>(entry->kernel(op));
      if (choice.kernel->backend == kHelper && choice.kernel->tier == core::Tier::kLastResort) {
        selector_.warn_once(
            "A convolution runs on a slow direct kernel, as no allowed cuDNN plan is right for it. The "
            "plan's report says why.");
      }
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
  core::Device& device = *selector_.platform_.device;
  device.synchronize(device.own_stream());  // An earlier failure is not this plan's fault.
  try {
    action(*built.plan);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice && error.code() != ErrorCode::kOutOfMemory) throw;
    if (error.code() == ErrorCode::kOutOfMemory) ++shortages_;
    built = {.refusal = error.what()};
  }
  try {
    device.synchronize(device.own_stream());
  } catch (const Error& error) {
    const PlanStore& store = selector_.store_;
    const bool noted = !store.directory().empty() && store.save(fatal_key(entry.kernel(op)), {});
    core::fail(ErrorCode::kDevice, "The ", entry.backend->name(), " plan ", entry.candidate.name, " for ",
               core::describe(op), " left the GPU unusable. ", error.what(),
               noted ? " Start again: the plan cache now rules out its engine for this kind of op."
                     : " With a plan cache on disk, the next start would avoid it.");
  }
  return false;
}

}  // namespace twinfuse::compat
