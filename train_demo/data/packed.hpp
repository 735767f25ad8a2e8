// Data sets whose images are packed into a few files, and which are held in memory.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "train_demo/data/dataset.hpp"

namespace train {

struct PackedImages {
  std::string format = {};
  Images training = {};
  Images test = {};  // Empty if there are no test files.
  std::vector<std::string> classes = {};
  // For messages.
  std::string pixels_source = {};
  std::string labels_source = {};
  std::string test_source = {};
};

// A data set that was recognized by the names of its files.
struct PackedSet {
  std::filesystem::path folder = {};
  std::filesystem::path example = {};  // One of its files.
  std::function<PackedImages()> read = {};
};

Dataset open_packed(const PackedSet& set, const DataOptions& options);

}  // namespace train
