#include "runtime/overlap.hpp"

#include <algorithm>

#include "device/device.hpp"

namespace twinfuse::layers {

std::vector<std::size_t> plan_joins(const std::vector<compat::Instruction>& instructions,
                                    const std::vector<std::vector<core::TensorId>>& reads,
                                    const std::vector<std::vector<core::TensorId>>& writes) {
  const auto share = [](const std::vector<core::TensorId>& some, const std::vector<core::TensorId>& others) {
    return std::ranges::find_first_of(some, others) != some.end();
  };
  const auto conflict = [&](std::size_t a, std::size_t b) {
    return share(reads[a], writes[b]) || share(writes[a], reads[b]) || share(writes[a], writes[b]);
  };
  constexpr std::size_t kMostOpen = core::SideStream::kMostOpen;
  std::vector<std::size_t> joins(instructions.size());
  std::vector<std::size_t> later;  // The weight gradients after i that can overlap, the nearest last.
  std::size_t after_exchange = instructions.size();
  for (std::size_t i = instructions.size(); i-- > 0;) {
    joins[i] = i + 1;
    if (instructions[i].kernel->op.is_exchange()) after_exchange = i + 1;
    if (instructions[i].kernel->op.kind != core::OpKind::kWeightGrad) continue;
    std::size_t limit = later.empty() ? after_exchange : std::min(after_exchange, joins[later.back()]);
    if (later.size() >= kMostOpen) limit = std::min(limit, later[later.size() - kMostOpen]);
    while (joins[i] < limit && !conflict(i, joins[i])) ++joins[i];
    if (joins[i] > i + 1) later.push_back(i);
  }
  return joins;
}

}  // namespace twinfuse::layers
