#pragma once

#include <cstdint>
#include <filesystem>

#include "train_demo/data/images.hpp"

namespace train {

struct Dataset {
  Images training = {};
  Images test = {};
  int classes = 0;  // One more than the largest training label.
};

// Reads train-images-idx3-ubyte, train-labels-idx1-ubyte and their t10k- twins, each plain or with .gz.
// Refuses, naming the file, whatever cannot be trained on in batches of `batch`.
Dataset read_mnist(const std::filesystem::path& folder, std::int64_t batch);

}  // namespace train
