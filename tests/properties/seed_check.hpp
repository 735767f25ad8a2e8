// One seed's spec on one backend, op by op and as a whole against the f64 oracle.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "twinfuse/verify.hpp"

namespace twinfuse::test {

struct Task {
  std::uint64_t seed = 0;
  BackendChoice backend = BackendChoice::kReference;

  bool operator<(const Task& other) const {
    return seed != other.seed ? seed < other.seed : backend < other.backend;
  }
};

enum class Outcome {
  kPassed,
  kWrong,
  kRefused,
  kCrashed,  // The process died or hung, or its device failed and cannot be trusted again.
};

// In the order of Outcome.
inline constexpr std::array<std::string_view, 4> kOutcomeNames{"passed", "wrong", "refused", "crashed"};

inline std::string_view name_of(Outcome outcome) {
  return kOutcomeNames.at(static_cast<std::size_t>(outcome));
}

struct Result {
  Outcome outcome = Outcome::kPassed;
  std::string detail = {};  // The wrong tensors and their errors, or the reason.
};

// Half of the seeds get noise.
InputKind input_kind(std::uint64_t seed);

// Keeps one context for each backend, opened at its first task, with tuning off.
class SeedChecker {
 public:
  explicit SeedChecker(PlantedFault fault = {}) : fault_(std::move(fault)) {}

  // Throws if the backend cannot be opened, which is no verdict on the seed.
  Result operator()(const Task& task);

 private:
  const Context& context_of(BackendChoice backend);

  PlantedFault fault_;
  std::map<BackendChoice, Context> contexts_;
};

}  // namespace twinfuse::test
