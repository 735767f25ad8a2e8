// Runs one op on values given as doubles.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "ops/ports.hpp"

namespace twinfuse::reference {

using Values = std::vector<double>;
using Tensors = std::map<core::Port, Values>;

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

enum class Engine { kBackend, kOracle };

// Returns `tensors` with the op's outputs added, so that it can feed the next op. Outputs start as NaN.
// The test fails if the op changes an input or writes outside a port.
Tensors run(const core::Op& op, Tensors tensors, Engine engine = Engine::kBackend);

// Close to a standard normal.
Values noise(std::int64_t count, std::uint64_t seed);
// From -2 to 2, so that sums of products are exact.
Values small_integers(std::int64_t count, std::uint64_t seed);
// Values for each port that the op reads.
Tensors make_inputs(const core::Op& op, Values (*make)(std::int64_t, std::uint64_t));

}  // namespace twinfuse::reference
