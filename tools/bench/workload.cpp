#include "workload.hpp"

#include <random>
#include <set>

namespace bench {

// The standard fixes this engine's output, but neither its distributions nor std::shuffle.
std::vector<twinfuse::InputShape> shuffled_steps(int sizes) {
  std::mt19937_64 engine(0);
  const auto side = [&] {
    return kSmallestSide + static_cast<std::int64_t>(engine() % (kLargestSide - kSmallestSide + 1));
  };
  std::set<std::pair<std::int64_t, std::int64_t>> seen;
  std::vector<twinfuse::InputShape> steps;
  while (std::ssize(seen) < sizes) {
    const twinfuse::InputShape input{.n = kBatch, .h = side(), .w = side(), .dtype = twinfuse::DType::kF16};
    if (seen.emplace(input.h, input.w).second) steps.insert(steps.end(), kVisits, input);
  }
  for (std::size_t left = steps.size(); left > 1; --left) std::swap(steps[left - 1], steps[engine() % left]);
  return steps;
}

}  // namespace bench
