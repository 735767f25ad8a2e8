// The binary versions of CIFAR-10 and CIFAR-100. Whatever is wrong with a file is refused, naming it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "train_demo/data/packed.hpp"

namespace train {

enum class Cifar : std::uint8_t { k10 = 10, k100 = 100 };  // The number of classes.

// One file of records. CIFAR-100 gives its fine labels.
Images read_cifar_file(const std::filesystem::path& path, Cifar kind);

// One name a line.
std::vector<std::string> read_class_names(const std::filesystem::path& path, Cifar kind);

bool is_cifar_name(std::string_view file_name);

// One for each folder and kind among those of `files` that have such a name.
std::vector<PackedSet> cifar_sets(const std::vector<std::filesystem::path>& files);

}  // namespace train
