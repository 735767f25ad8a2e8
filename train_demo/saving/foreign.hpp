// Weights as other libraries and people's own wrappers save them.
#pragma once

#include <filesystem>

#include "train_demo/parameters.hpp"

namespace train {

// For a file that did not read as safetensors. Refuses it with a remedy if its first bytes or its name tell
// what it is.
void refuse_other_format(const std::filesystem::path& path);

// Takes a prefix such as "model." off the ResNet's names, and removes its head unless that is torchvision's.
// Returns the names of what it removed. Refuses, naming `file`, names that it knows and cannot use.
std::vector<std::string> keep_backbone(Tensors& tensors, const std::string& file);

}  // namespace train
