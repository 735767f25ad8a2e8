// Lists folders in the order of their names' bytes, without what is hidden or left by a file manager.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "train_demo/data/limits.hpp"

namespace train {

// Follows links, except those that lead back up. Refuses a folder that cannot be listed.
std::vector<std::string> subfolders_of(const std::filesystem::path& folder);

struct Walk {
  int depth = kMaxFolderDepth;  // Levels of subfolders.
  // Passes over folders that are too deep or cannot be listed, which are otherwise refused.
  bool lenient = false;
};

// Calls `wanted` with the relative path of each file until it returns true, and returns whether it did.
// Links are followed, but no folder is entered twice. A broken link counts as a file.
bool any_file(const std::filesystem::path& folder, const Walk& walk,
              const std::function<bool(const std::string&)>& wanted);

}  // namespace train
