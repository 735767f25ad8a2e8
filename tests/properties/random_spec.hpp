#pragma once

#include <cstdint>
#include <string>

namespace twinfuse::test {

// The seeds from this one on give networks that are built by hand.
inline constexpr std::uint64_t kFirstNetworkSeed = 1'000'000'000;

// The text of a small, valid spec. A seed gives the same text on every machine.
std::string random_spec(std::uint64_t seed);

}  // namespace twinfuse::test
