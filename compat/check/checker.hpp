// The check during training: each live op runs a second time, another way, on the same inputs.
#pragma once

#include <mutex>

#include "compat/check/range.hpp"
#include "compat/check/twins.hpp"

namespace twinfuse::compat {

using SaveReplay = std::function<std::string(const Mismatch&)>;

class Checker {
 public:
  Checker(const Platform& platform, const ContextOptions& options, Selector& selector)
      : platform_(platform),
        options_(options),
        selector_(selector),
        twins_(selector),
        ranges_(*platform.device, options.log) {}

  // One checked forward or backward pass. Its scratch memory ends with it.
  class Pass {
   public:
    Pass(Checker& checker, const std::vector<const Instruction*>& instructions, Stream stream);
    // Runs one of those instructions as an unchecked pass would, and compares its outputs.
    // `save` writes a replay of the instruction's layer, and returns the file's name.
    void run(const Instruction& instruction, core::Args args, void* workspace, const SaveReplay& save);
    bool has_mismatched() const { return mismatched_; }

   private:
    struct SecondRun {
      core::Problem problem;
      std::vector<void*> addresses;  // Of the twin's tensors.
    };

    std::vector<SecondRun> prepare(const Kernel& live, core::Args& all, const std::vector<Twin>& twins);
    void run_twin(const Twin& twin, const std::vector<void*>& addresses);
    // Returns whether the twin's results are to replace the live ones.
    bool judge(const Instruction& instruction, const std::string& layer, const core::Problem& problem,
               const Twin& twin, const SaveReplay& save);
    void repair(const Twin& twin, const core::Problem& problem) const;
    void run_again(const core::Member& member, const core::Problem& problem);
    bool is_beyond_range(const Instruction& instruction) const;

    Checker& checker_;
    Stream stream_;
    Scratch scratch_;
    Comparator comparator_;
    Twins::ByKernel twins_;
    std::set<std::string> beyond_range_;  // The blocks in which a batch norm of this pass has left its range.
    bool mismatched_ = false;
  };

  // Runs an instruction as every pass does, checked or not.
  void launch(const Instruction& instruction, const core::Args& args, void* workspace, Stream stream) const;
  RangeWatch& ranges() { return ranges_; }

  // The outcome of comparing a region with its plain schedule: the share of the tolerance that it used, or
  // nothing if it had to be skipped.
  void count_region(std::optional<double> share);
  // Acts as ContextOptions::on_mismatch says. `wrong` is null if no one kernel is to blame.
  void respond(Mismatch mismatch, const Kernel* wrong, const SaveReplay& save);

  CheckSummary summary();
  std::optional<double> take_distance();

 private:
  template <class Change>
  void update(const Change& change) {
    const std::lock_guard lock(mutex_);
    change(summary_);
  }
  void warn(const std::string& message) const;

  const Platform& platform_;
  const ContextOptions& options_;
  Selector& selector_;
  Twins twins_;
  RangeWatch ranges_;
  mutable std::mutex mutex_;
  CheckSummary summary_;
  std::optional<double> distance_;
  std::set<std::string> replayed_;  // Layers.
};

}  // namespace twinfuse::compat
