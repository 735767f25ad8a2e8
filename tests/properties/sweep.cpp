#include "properties/sweep.hpp"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <iomanip>
#include <optional>
#include <ostream>

#include "base/text.hpp"
#include "properties/random_spec.hpp"
#include "properties/sweep_log.hpp"

namespace twinfuse::test {
namespace {

constexpr int kPollMilliseconds = 100;

class Sweep {
 public:
  Sweep(const SweepOptions& options, const Check& check, std::ostream& out)
      : options_(options), check_(check), out_(out), log_(options.log), slots_(options.jobs) {}

  bool run() {
    find_pending();
    while (hand_out()) collect();
    return summarize();
  }

 private:
  struct Slot {
    std::optional<Worker> worker;
    std::optional<Task> task;
    double started = 0;
  };

  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void find_pending() {
    for (std::uint64_t i = 0; i < options_.count; ++i) {
      for (const BackendChoice backend : options_.backends) {
        const Task task{options_.first + i, backend};
        const Result* known = log_.find(task);
        if (known == nullptr || (options_.retry_failed && known->outcome != Outcome::kPassed)) {
          pending_.push_back(task);
        } else {
          print_if_failed(task, *known);
        }
      }
    }
  }

  // Returns whether any worker is busy.
  bool hand_out() {
    for (int i = 0; i < options_.jobs; ++i) {
      Slot& slot = slots_[i];
      if (slot.task || pending_.empty() || seconds() >= options_.seconds) continue;
      if (!slot.worker) slot.worker.emplace(check_, i, options_.jobs);
      slot.task = pending_.front();
      pending_.pop_front();
      slot.started = seconds();
      slot.worker->send(*slot.task);
    }
    return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.task.has_value(); });
  }

  void collect() {
    std::vector<pollfd> waits;
    waits.reserve(slots_.size());
    for (const Slot& slot : slots_) waits.push_back({slot.task ? slot.worker->descriptor() : -1, POLLIN, 0});
    poll(waits.data(), waits.size(), kPollMilliseconds);
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = slots_[i];
      if (waits[i].revents != 0) {
        finish(slot, slot.worker->receive());
      } else if (slot.task && seconds() - slot.started > options_.timeout) {
        finish(slot, {Outcome::kCrashed,
                      core::text("The worker gave no answer in ", options_.timeout, " seconds.")});
      }
    }
  }

  void finish(Slot& slot, const Result& result) {
    log_.append(*slot.task, result);
    print_if_failed(*slot.task, result);
    slot.task.reset();
    if (result.outcome == Outcome::kCrashed) slot.worker.reset();
    ++finished_;
  }

  void print_if_failed(const Task& task, const Result& result) {
    if (result.outcome == Outcome::kPassed) return;
    out_ << "Seed " << task.seed << " on " << to_string(task.backend) << ", " << name_of(result.outcome)
         << " on " << to_string(input_kind(task.seed)) << " data: " << random_spec(task.seed) << "\n"
         << result.detail << "\n\n"
         << std::flush;
  }

  bool summarize() {
    constexpr int kWidth = 10;
    bool failed = false;
    out_ << std::setw(kWidth) << "backend";
    for (const std::string_view name : kOutcomeNames) out_ << std::setw(kWidth) << name;
    out_ << std::setw(kWidth) << "not run"
         << "\n";
    for (const BackendChoice backend : options_.backends) {
      std::array<std::uint64_t, kOutcomeNames.size() + 1> counts{};
      for (std::uint64_t i = 0; i < options_.count; ++i) {
        const Result* result = log_.find({options_.first + i, backend});
        ++(result == nullptr ? counts.back() : counts.at(static_cast<std::size_t>(result->outcome)));
        failed = failed || (result != nullptr && result->outcome != Outcome::kPassed);
      }
      out_ << std::setw(kWidth) << to_string(backend);
      for (const std::uint64_t count : counts) out_ << std::setw(kWidth) << count;
      out_ << "\n";
    }
    out_ << "This run added " << finished_ << " to the log in " << static_cast<int>(seconds())
         << " seconds.\n";
    if (!pending_.empty())
      out_ << "Time ran out with " << pending_.size() << " left. Run it again to go on.\n";
    return !failed;
  }

  const SweepOptions& options_;
  const Check& check_;
  std::ostream& out_;
  SweepLog log_;
  std::vector<Slot> slots_;
  std::deque<Task> pending_;
  std::uint64_t finished_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

bool run_sweep(const SweepOptions& options, const Check& check, std::ostream& out) {
  return Sweep(options, check, out).run();
}

}  // namespace twinfuse::test
