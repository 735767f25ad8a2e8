#pragma once

#include <cstdint>
#include <string>

namespace twinfuse::test {

// The text of a small, valid spec. A seed gives the same text on every machine.
std::string random_spec(std::uint64_t seed);

}  // namespace twinfuse::test
