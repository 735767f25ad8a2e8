#pragma once

#include <cstdint>

#include "twinfuse/spec.hpp"

namespace twinfuse::test {

// A small graph of primitives, in arrangements that no layer class builds. It grows by up to `steps` nodes or
// runs of nodes. A seed gives the same one on every machine.
Spec random_network(std::uint64_t seed, DType dtype, int steps = 4);

}  // namespace twinfuse::test
