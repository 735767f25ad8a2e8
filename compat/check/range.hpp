// Tells the user of batch norms whose statistics have left the range of cuDNN's forms, in checked and
// unchecked calls alike.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "compat/select/choice.hpp"
#include "device/device.hpp"

namespace twinfuse::compat {

bool finalizes_raw_sums(const core::Op& op);

// Whether the mean, invstd and gamma in `args` lie outside the range of that guarded instruction's form. It
// waits for the stream.
bool is_out_of_range(const Instruction& finalize, const core::Args& args, core::Device& device,
                     Stream stream);

class RangeWatch {
 public:
  RangeWatch(core::Device& device, LogHook log) : device_(device), log_(std::move(log)) {}

  // For an instruction that finalizes_raw_sums. `exact` is that of the kernel that took them.
  core::RangeGuard guard_for(const Instruction& instruction, bool exact);
  // Counts the notes that guards have left by now, and warns once for each layer. It does not wait for the
  // device.
  void collect();
  std::int64_t warnings() const { return warnings_; }

 private:
  struct Watched {
    std::string layer, form;
    double most_deviations;

    bool operator<(const Watched& other) const {
      return std::tie(layer, form, most_deviations) <
             std::tie(other.layer, other.form, other.most_deviations);
    }
    std::string sentence(core::RangeNote note) const;
  };

  core::Device& device_;
  LogHook log_;
  std::atomic<std::int64_t> warnings_ = 0;
  std::mutex mutex_;
  std::vector<std::shared_ptr<std::uint64_t>> pages_;
  std::map<Watched, std::uint64_t*> notes_;
  std::set<std::string> warned_;
};

}  // namespace twinfuse::compat
