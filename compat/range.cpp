#include "compat/range.hpp"

#include <algorithm>
#include <bit>

#include "core/text.hpp"

namespace twinfuse::compat {

bool finalizes_raw_sums(const core::Op& op) {
  const bool finalizes = op.kind == core::OpKind::kFinalize || op.kind == core::OpKind::kSyncFinalize;
  return finalizes && op.moments == core::Moments::kRaw;
}

core::RangeGuard RangeWatch::guard_for(const Instruction& instruction, bool exact) {
  constexpr std::size_t kPage = 512;
  const Form form = instruction.kernel->op.half_scale ? Form::kHalfScale
                    : exact                           ? Form::kRawSums
                                                      : Form::kUnroundedSums;
  const std::pair key{instruction.layer, form};
  const std::lock_guard lock(mutex_);
  if (!notes_.contains(key)) {
    if (notes_.size() == pages_.size() * kPage) pages_.push_back(device_.shared_with_host(kPage));
    notes_.emplace(key, pages_.back().get() + notes_.size() % kPage);
  }
  return {notes_.at(key), form == Form::kRawSums ? kRawSumRange : kRoundedRange};
}

std::string RangeWatch::sentence(const std::string& layer, Form form, core::RangeNote note) {
  const char* name = form == Form::kHalfScale ? "an f16 scale and bias"
                     : form == Form::kRawSums ? "raw sums"
                                              : "sums taken inside cuDNN's convolution";
  const std::string excess =
      note.deviations < 0
          ? core::text("a folded scale of ", -note.deviations, ", which is too large for f16")
          : core::text("a mean of ", note.deviations, " standard deviations, and ", name,
                       " lose accuracy beyond ", form == Form::kRawSums ? kRawSumRange : kRoundedRange);
  return core::text("In ", layer, ", channel ", note.channel, " has ", excess,
                    ". The auto backend has no such limit, and neither has f32.");
}

void RangeWatch::collect() {
  std::vector<std::string> messages;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, word] : notes_) {
      const std::atomic_ref<std::uint64_t> note(*word);
      if (note.load(std::memory_order_relaxed) == 0) continue;
      const auto found = std::bit_cast<core::RangeNote>(note.exchange(0));
      ++warnings_;
      if (left_.insert(key.first).second) messages.push_back(sentence(key.first, key.second, found));
    }
  }
  for (const std::string& message : messages) {
    if (log_) log_(LogLevel::kWarning, message);
  }
}

bool RangeWatch::was_left(const std::string& path) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(left_, [&](const std::string& layer) { return core::at_or_below(layer, path); });
}

}  // namespace twinfuse::compat
