// The file format of MNIST, plain or gzipped. Whatever is wrong with a file is refused, naming it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "train_demo/data/images.hpp"

namespace train {

// All labels are zero.
Images read_idx_images(const std::filesystem::path& path);

std::vector<std::int32_t> read_idx_labels(const std::filesystem::path& path);

}  // namespace train
