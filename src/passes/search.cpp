#include "passes/search.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/text.hpp"
#include "network/partition.hpp"
#include "passes/exchange.hpp"

namespace twinfuse::layers {
namespace {

using compat::ChoicePtr;
using compat::Policy;
using compat::Record;
using core::Op;
using Ops = std::vector<Op>;
using Session = compat::Selector::Session;

// The counts come first, and matter only when one API was asked for.
struct Cost {
  int unsolved = 0;
  int foreign = 0;    // The kernels of ops in which that API has no part.
  int unfused = 0;    // Its calls that are not its fused ones. This and the next count only without timing.
  int borrowed = 0;   // The helper's kernels.
  double amount = 0;  // Microseconds if timed, else bytes moved.
  int kernels = 0;

  bool beats(const Cost& other, double margin) const {
    return std::tuple(unsolved, foreign, unfused, borrowed, amount + margin) <
           std::tuple(other.unsolved, other.foreign, other.unfused, other.borrowed, other.amount);
  }
};

// Within a block an alternative has to win by more than a timing's noise, so that the more exact one keeps a
// tie.
constexpr double kMargin = 2;

void append(Ops& to, const Ops& ops) { to.insert(to.end(), ops.begin(), ops.end()); }

// Equal regions share a key, and so a decision.
std::string key_of(std::string subject, const Ops& ops) {
  for (const Op& op : ops) subject += "; " + core::describe(op);
  return subject;
}

// One block alone, at its size in the network.
struct Region {
  core::Network network;
  Shape input;
  Settings settings;
  Forms plain;
  std::string key = key_of(settings.synchronized ? "synchronized forms" : "forms", ops(plain));

  Ops ops(const Forms& forms) const { return backend_ops(lower(network, input, settings, {forms}).program); }
};

std::vector<Region> find_regions(const core::Network& network, const Shape& input, Settings settings) {
  const core::Parts parts(network, input, settings.input_gradient, settings.synchronized);
  std::vector<Region> regions;
  for (std::size_t i = 0; i < network.blocks().size(); ++i) {
    core::Part part = parts.take(i, i + 1);
    part.network.isolate_outputs();
    settings.input_gradient = part.input_gradient;
    const Forms plain = plain_forms(part.network, settings).front();
    regions.push_back({std::move(part.network), part.input, settings, plain});
  }
  return regions;
}

// Where time decides, every alternative's ops are built and timed. Otherwise the cost follows
// from what is admitted, so the search runs on forecasts, resolves only the ops of its winners, and goes
// again until no forecast is left among them.
class Search {
 public:
  Search(Session& session, const Policy& policy)
      : session_(session), policy_(policy), timed_(policy.times_parts()) {}

  Chosen run(const core::Network& network, const Shape& input, const Settings& settings, Reach reach) {
    const std::vector<Region> regions = find_regions(network, input, settings);
    const std::vector<Forms> plain = plain_forms(network, settings);
    Chosen chosen;
    for (bool again = true; again;) {
      decided_.clear();
      chosen = {plain};
      choose_forms(regions, chosen);
      if (timed_) save();  // Nothing is saved once memory has run short, as it may for a fusion.
      Lowered lowered = lower(network, input, settings, chosen.forms);
      choose_fusions(lowered, reach, chosen);
      again = resolve_forecasts(backend_ops(lowered.program));
    }
    save();
    return chosen;
  }

 private:
  using Seen = std::map<std::string, ChoicePtr>;  // By the ops' descriptions.

  void save() {
    for (const auto& [key, record] : std::exchange(decided_, {})) session_.save(key, policy_, record);
  }

  Policy trying() const { return timed_ ? policy_ : Policy{.own = policy_.own, .forecast = true}; }

  // From the cache on disk, if it is there and `fits`, or from this round. Null if it is still open.
  const Record* known(const std::string& key, const std::function<bool(const Record&)>& fits) {
    const auto [place, fresh] = loaded_.try_emplace(key);
    std::optional<Record>& record = place->second;
    if (fresh) record = session_.load(key, policy_);
    if (record && fits(*record)) return &*record;
    const auto found = decided_.find(key);
    return found == decided_.end() ? nullptr : &found->second;
  }

  void choose_forms(const std::vector<Region>& regions, Chosen& chosen) {
    const auto recall = [&](const Region& region) {
      return known(region.key,
                   [&](const Record& each) { return Forms(region.plain).set_values(each.schedule); });
    };
    std::set<std::string> open;
    Ops likely;
    for (const Region& region : regions) {
      if (region.plain.knob_count() == 0 || recall(region) != nullptr || !open.insert(region.key).second)
        continue;
      append(likely, region.ops(region.plain));
      for (std::size_t knob = 0; knob < region.plain.knob_count(); ++knob) {
        for (const Forms& variant : region.plain.variants(knob)) append(likely, region.ops(variant));
      }
    }
    session_.prepare(likely, trying());
    for (const Region& region : regions) {
      if (open.erase(region.key) > 0) decided_[region.key] = climb(region);
      const Record* const record = region.plain.knob_count() > 0 ? recall(region) : nullptr;
      Forms& forms = chosen.forms[chosen.rejected_forms.size()];
      chosen.rejected_forms.push_back(record != nullptr ? record->rejected : std::vector<CandidateReport>{});
      if (record != nullptr) forms.set_values(record->schedule);
    }
  }

  // Turns one knob at a time, and keeps what helps.
  Record climb(const Region& region) {
    Seen seen;
    Forms best = region.plain;
    Cost lowest = cost(region.ops(best), seen);
    for (std::size_t knob = 0; knob < best.knob_count(); ++knob) {
      for (const Forms& variant : best.variants(knob)) {
        const Cost each = cost(region.ops(variant), seen);
        if (!each.beats(lowest, kMargin)) continue;
        best = variant;
        lowest = each;
      }
    }
    return record_of(best.values(), region.ops(best), seen);
  }

  void choose_fusions(Lowered& lowered, Reach reach, Chosen& chosen) {
    const auto key = [](const Fusion& fusion) {
      return key_of(key_of(core::text("fusion, ", fusion.rule), fusion.apart) + "; as", fusion.fused);
    };
    const auto recall = [&](const Fusion& fusion) {
      return known(key(fusion), [](const Record& each) { return each.schedule.size() == 1; });
    };
    Ops likely;
    Lowered all_fused = lowered;
    fuse(all_fused, reach, [&](const Fusion& fusion) {
      if (recall(fusion) != nullptr) return true;
      append(likely, fusion.apart);
      append(likely, fusion.fused);
      return true;
    });
    session_.prepare(likely, trying());
    FusionNames names;
    fuse(lowered, reach, [&](const Fusion& fusion) {
      const Record* record = recall(fusion);
      if (record == nullptr) {
        Seen seen;
        const Cost apart = cost(fusion.apart, seen), fused = cost(fusion.fused, seen);
        const bool wins = fusion.saves_only_a_launch ? fused.unsolved == 0 && fused.kernels < apart.kernels
                                                     : fused.beats(apart, fusion.crosses ? 0 : kMargin);
        record =
            &(decided_[key(fusion)] = record_of({wins ? 1 : 0}, wins ? fusion.fused : fusion.apart, seen));
      }
      const std::string name = names.next(fusion);
      if (record->schedule[0] != 0) chosen.fusions.insert(name);
      chosen.rejected_fusions[name] = record->rejected;
      return record->schedule[0] != 0;
    });
  }

  // The ops that run tell their own story in the report.
  static Record record_of(std::vector<int> decision, const Ops& winners, Seen seen) {
    for (const Op& op : winners) seen.erase(core::describe(op));
    Record record{.schedule = std::move(decision)};
    for (const auto& [name, choice] : seen) {
      const bool missed =
          choice->op.is_convolution() && !choice->kernel && choice->op.moments() != core::Moments::kCentred;
      for (const CandidateReport& each : choice->rejected) {
        if (each.verdict == Verdict::kRefused && missed) record.rejected.push_back(each);
      }
      compat::add_once(record.rejected, choice->failures());
    }
    return record;
  }

  // Returns whether a decision may have rested on a forecast of one of the ops.
  bool resolve_forecasts(Ops ops) {
    if (timed_ || decided_.empty()) return false;
    std::erase_if(ops, [&](const Op& op) { return !resolved_.try_emplace(core::describe(op)).second; });
    session_.prepare(ops, policy_);
    for (const Op& op : ops) resolved_[core::describe(op)] = session_.resolve(op, policy_);
    return !ops.empty();
  }

  Cost cost(const Ops& ops, Seen& seen) {
    Cost total;
    const bool one_api = !policy_.own.empty();
    for (const Op& op : ops) {
      const std::string name = core::describe(op);
      ChoicePtr& choice = seen[name];
      if (!choice) choice = resolved_.contains(name) ? resolved_[name] : session_.resolve(op, trying());
      total.unsolved += choice->found() ? 0 : 1;
      const bool foreign = one_api && !choice->kernel_of(policy_.own);
      for (const compat::KernelPtr& kernel : choice->kernels()) {
        ++total.kernels;
        total.foreign += foreign ? 1 : 0;
        total.unfused += one_api && !timed_ && kernel->tier != core::Tier::kFused ? 1 : 0;
        total.borrowed += one_api && !timed_ && kernel->backend != policy_.own ? 1 : 0;
        total.amount += timed_ ? kernel->microseconds : static_cast<double>(core::traffic(kernel->op));
      }
    }
    return total;
  }

  Session& session_;
  const Policy& policy_;
  bool timed_;
  Seen resolved_;
  std::map<std::string, std::optional<Record>> loaded_;
  std::map<std::string, Record> decided_;
};

}  // namespace

std::string FusionNames::next(const Fusion& fusion) {
  const std::string place = core::text(fusion.rule, " at ", fusion.member, " ", fusion.layer);
  return core::text(counts_[place]++, " ", place);
}

Chosen search(Session& session, const Policy& policy, const core::Network& network, const Shape& input,
              const Settings& settings, Reach reach) {
  return Search(session, policy).run(network, input, settings, reach);
}

Ops backend_ops(const core::Program& program) {
  Ops ops;
  for (const core::Step& step : program.steps) {
    if (needs_backend(step.op)) ops.push_back(step.op);
  }
  return ops;
}

}  // namespace twinfuse::layers
