#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "train_demo/data/dataset.hpp"

namespace train {

// A file takes 12 bytes and its relative path.
struct ImageFiles::Index {
  std::filesystem::path folder = {};
  std::string names = {};                   // The paths within `folder`, end to end.
  std::vector<std::uint64_t> starts = {0};  // [count + 1], into `names`.
  std::vector<std::int32_t> labels = {};    // [count]

  void add(std::string_view relative_path, std::int32_t label) {
    names += relative_path;
    starts.push_back(names.size());
    labels.push_back(label);
  }

  std::int64_t count() const { return std::ssize(labels); }
  std::string_view name(std::int64_t file) const {
    return std::string_view(names).substr(starts[file], starts[file + 1] - starts[file]);
  }
  std::filesystem::path path(std::int64_t file) const { return folder / name(file); }
};

}  // namespace train
