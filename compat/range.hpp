// Tells the user of batch norms whose statistics have left the range of cuDNN's forms, in checked and
// unchecked calls alike.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "compat/choice.hpp"
#include "core/device.hpp"

namespace twinfuse::compat {

// The largest |mean| / deviation at which each form still keeps a batch norm's output to about 1%: an f16
// scale and bias, or sums of values that are rounded afterwards; and raw sums of the values as stored.
inline constexpr double kRoundedRange = 16, kRawSumRange = 128;

bool finalizes_raw_sums(const core::Op& op);

class RangeWatch {
 public:
  RangeWatch(core::Device& device, LogHook log) : device_(device), log_(std::move(log)) {}

  // For an instruction that finalizes_raw_sums. `exact` is that of the kernel that took them.
  core::RangeGuard guard_for(const Instruction& instruction, bool exact);
  // Counts the notes that guards have left by now, and warns once for each layer. It does not wait for the
  // device.
  void collect();
  std::int64_t warnings() const { return warnings_; }
  // Whether a batch norm at or below `path` has ever left its range.
  bool was_left(const std::string& path) const;

 private:
  enum class Form { kHalfScale, kUnroundedSums, kRawSums };

  static std::string sentence(const std::string& layer, Form form, core::RangeNote note);

  core::Device& device_;
  LogHook log_;
  std::atomic<std::int64_t> warnings_ = 0;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<std::uint64_t>> pages_;
  std::map<std::pair<std::string, Form>, std::uint64_t*> notes_;  // By layer.
  std::set<std::string> left_;
};

}  // namespace twinfuse::compat
