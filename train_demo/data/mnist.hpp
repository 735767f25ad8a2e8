// Data sets like MNIST: a file of images and one of labels to train on, and perhaps two more to test on.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "train_demo/data/packed.hpp"

namespace train {

// Such as train-images-idx3-ubyte, t10k-labels.idx1-ubyte.gz or emnist-digits-test-images-idx3-ubyte.
bool is_mnist_name(std::string_view file_name);

// One for each folder and prefix among those of `files` that have such a name.
std::vector<PackedSet> mnist_sets(const std::vector<std::filesystem::path>& files);

}  // namespace train
