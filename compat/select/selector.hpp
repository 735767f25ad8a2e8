// Chooses what runs each op, and remembers it.
#pragma once

#include <list>
#include <mutex>
#include <set>
#include <unordered_map>

#include "compat/select/choice.hpp"
#include "compat/select/offers.hpp"
#include "compat/select/plan_store.hpp"
#include "compat/select/trial.hpp"

namespace twinfuse::compat {

class Selector {
 public:
  static constexpr std::size_t kCachedChoices = 4096;

  Selector(const Platform& platform, const ContextOptions& options, std::size_t capacity = kCachedChoices);

  // One round of planning. It has the selector to itself, and its scratch memory ends with it.
  class Session {
   public:
    explicit Session(Selector& selector);

    // The choice is not found() if nothing is both able and right. Throws ErrorCode::kOutOfMemory.
    ChoicePtr resolve(const core::Op& op, const Policy& policy);
    // Times nothing. It compiles, or takes the direct kernel, only where there is no other way.
    ChoicePtr resolve_cheaply(const core::Op& op, const std::string& own = "");
    // Builds, side by side, the plans that resolving these ops will start with.
    void prepare(const std::vector<core::Op>& ops, const Policy& policy);

    // For ops that differ from tuned ones in batch or image size only: the like of each precedent, admitted
    // at the new size. It times nothing, and compiles only where there is no other way.
    std::vector<ChoicePtr> follow(const std::vector<core::Op>& ops, const std::vector<ChoicePtr>& precedents,
                                  const Policy& policy);

    // The cache on disk, for decisions above single ops. It is used only with tuning.
    std::optional<Record> load(const std::string& key, const Policy& policy) const;
    void save(const std::string& key, const Policy& policy, const Record& record);
    // From now on nothing is loaded, so everything that is not in memory is decided afresh.
    void ignore_records() { ignores_records_ = true; }

   private:
    using Backends = std::vector<const core::Backend*>;
    using Tiers = std::initializer_list<core::Tier>;

    Backends backends(std::string_view name) const;
    ChoicePtr recall(const core::Op& op, const Policy& policy);
    Choice finalizing(const core::Op& op, const Policy& policy);
    Choice mix(const core::Op& op, const Policy& policy);
    Choice prefer_own(const core::Op& op, const Policy& policy);
    Choice decomposed(const core::Op& op, const Policy& policy);

    // contest.cpp. These set choice.kernel to the best admitted candidate, if any, and list the rest as
    // rejected.
    bool compete(Choice& choice, const Backends& from, Tiers tiers, const Policy& policy);
    bool contend(Choice& choice, std::vector<Entry*> entries, bool tune, const Kernel* precedent = nullptr);
    bool attempt(Entry& entry, const core::Op& op, const std::function<void(const core::Plan&)>& action);
    // Why the candidate must not even be tried; or nothing.
    std::string prohibition(const Kernel& kernel) const;
    bool may_compile(const core::Op& op, const Policy& policy);
    bool has_own_kernel(const core::Op& op);
    bool may_ask(const core::Backend& backend, const core::Op& op, const Policy& policy);
    bool may_try(const Entry& entry, const core::Op& op, const Policy& policy);

    // following.cpp.
    ChoicePtr follow(const core::Op& op, const Choice& precedent, const Policy& policy);
    std::vector<Entry*> successors(const core::Op& op, const Kernel& precedent);

    Selector& selector_;
    std::unique_lock<std::mutex> lock_;
    core::Device::Scope scope_;
    Offers offers_;
    TrialMemory memory_;
    bool ignores_records_ = false;
    int shortages_ = 0;  // Candidates that were skipped for lack of memory.
  };

  // The candidate is not chosen again. Plans that already hold it keep working.
  void ban(const Kernel& kernel);
  bool is_banned(const Kernel& kernel) const;
  bool has_bans() const;

 private:
  static std::string cache_key(const std::string& subject, const Policy& policy);
  static std::string kernel_key(const Kernel& kernel);
  void warn_once(const std::string& message);
  ChoicePtr cached(const std::string& key);
  void remember(const std::string& key, const ChoicePtr& choice);

  const Platform& platform_;
  const ContextOptions& options_;
  PlanStore store_;
  std::set<std::string> warned_;

  std::mutex planning_;
  std::size_t capacity_;
  std::list<std::pair<std::string, ChoicePtr>> recent_;  // Most recently used first.
  std::unordered_map<std::string, decltype(recent_)::iterator> by_key_;

  mutable std::mutex banning_;
  std::set<std::string> banned_;
};

}  // namespace twinfuse::compat
