// The test split of a data set that comes with none.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace train {

constexpr const char* kHeldOutDescription = "a tenth of each class, picked by the seed";

// Marks a tenth of each class, rounded down, but one image if it has from 2 to 9.
// Refuses, naming `folder`, labels that all occur once.
std::vector<bool> held_out(const std::vector<std::int32_t>& labels, std::uint64_t seed,
                           const std::filesystem::path& folder);

}  // namespace train
