#include "compat/check/range.hpp"

#include <bit>

#include "base/text.hpp"

namespace twinfuse::compat {

bool finalizes_raw_sums(const core::Op& op) {
  const bool finalizes = op.kind == core::OpKind::kFinalize || op.kind == core::OpKind::kSyncFinalize;
  return finalizes && op.moments() == core::Moments::kRaw;
}

bool is_out_of_range(const Instruction& finalize, const core::Args& args, core::Device& device,
                     Stream stream) {
  const core::Op& op = finalize.kernel->op;
  const auto download = [&](core::Port port) {
    std::vector<float> values(op.shape.c);
    device.copy(values.data(), args[port], values.size() * sizeof(float), stream);
    return values;
  };
  const auto mean = download(core::Port::kMean), invstd = download(core::Port::kInvStd),
             gamma = download(core::Port::kGamma);
  std::uint64_t note = 0;
  const core::RangeGuard guard{&note, finalize.guard.most_deviations};
  // A little less, so that a variance which the guard has raised counts too.
  for (std::int64_t c = 0; c < op.shape.c; ++c)
    guard(op, c, mean[c], 0.999 / (double{invstd[c]} * invstd[c]) - op.eps, gamma[c]);
  return note != 0;
}

// A form's error is one rounding of the mean to 16 bits, or for raw sums the square of the range times a few
// of f32's roundings.
core::RangeGuard RangeWatch::guard_for(const Instruction& instruction, bool exact) {
  constexpr std::size_t kPage = 512;
  const core::Op& op = instruction.kernel->op;
  Watched key{instruction.layer, "raw sums", 128};
  if (op.half_scale || !exact) {
    key.form = op.half_scale ? "an f16 scale and bias" : "sums taken inside cuDNN's convolution";
    key.most_deviations = core::kErrorInRange / core::unit_roundoff(op.dtype);
  }
  const std::lock_guard lock(mutex_);
  if (!notes_.contains(key)) {
    if (notes_.size() == pages_.size() * kPage) pages_.push_back(device_.shared_with_host(kPage));
    notes_.emplace(key, pages_.back().get() + notes_.size() % kPage);
  }
  return {notes_.at(key), key.most_deviations};
}

std::string RangeWatch::Watched::sentence(core::RangeNote note) const {
  const std::string excess =
      note.deviations < 0 ? core::text("a folded scale of ", -note.deviations, ", which is too large for f16")
                          : core::text("a mean of ", note.deviations, " standard deviations, and ", form,
                                       " lose accuracy beyond ", most_deviations);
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
      if (warned_.insert(key.layer).second) messages.push_back(key.sentence(found));
    }
  }
  for (const std::string& message : messages) {
    if (log_) log_(LogLevel::kWarning, message);
  }
}

}  // namespace twinfuse::compat
