#include "train_demo/data/held_out.hpp"

#include <algorithm>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/step_math.hpp"

namespace train {

std::vector<bool> held_out(const std::vector<std::int32_t>& labels, std::uint64_t seed,
                           const std::filesystem::path& folder) {
  std::vector<std::uint64_t> unseen(std::ranges::max(labels) + 1);
  for (const std::int32_t label : labels) ++unseen[label];
  if (std::ranges::max(unseen) < 2) {
    refuse("Each class in ", in_quotes(folder), " has just one image, which leaves none to test on.");
  }
  std::vector<std::uint64_t> wanted = unseen;
  for (std::uint64_t& count : wanted) count = count < 2 ? 0 : std::max<std::uint64_t>(count / 10, 1);

  // Taking each with the chance wanted / unseen makes every subset of that size equally likely.
  std::vector<bool> chosen(labels.size());
  for (std::int64_t i = 0; i < std::ssize(labels); ++i) {
    const std::int32_t label = labels[i];
    chosen[i] = random_bits(seed, Draw::kSplit, 0, i) % unseen[label]-- < wanted[label];
    if (chosen[i]) --wanted[label];
  }
  return chosen;
}

}  // namespace train
