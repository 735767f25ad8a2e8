#include "train_demo/data/walk.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <system_error>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

bool is_stray(std::string_view name) {
  // @eaDir holds a Synology server's thumbnails.
  constexpr std::array<std::string_view, 5> kStray{"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN",
                                                   "System Volume Information"};
  return name.starts_with('.') || std::ranges::find(kStray, name) != kStray.end();
}

fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

// Whether the link's target holds any of the folders on the way to the link.
bool leads_back_up(const fs::path& link) {
  const fs::path target = real_path(link);
  for (fs::path above = link.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    const fs::path real = real_path(above);
    if (std::mismatch(target.begin(), target.end(), real.begin(), real.end()).first == target.end()) {
      return true;
    }
  }
  return false;
}

struct Listing {
  std::vector<std::string> files;
  std::vector<std::string> folders;
};

Listing list(const fs::path& folder, bool lenient) {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::string name = entry->path().filename();
    if (is_stray(name)) continue;
    std::error_code broken;
    if (entry->is_directory(broken)) {
      if (!entry->is_symlink(broken) || !leads_back_up(entry->path())) {
        listing.folders.push_back(std::move(name));
      }
    } else if (entry->is_regular_file(broken) || broken) {
      listing.files.push_back(std::move(name));
    }
  }
  if (error && !lenient)
    refuse("The folder ", in_quotes(folder), " cannot be listed: ", error.message(), ".");
  std::ranges::sort(listing.files);
  std::ranges::sort(listing.folders);
  return listing;
}

struct Walker {
  const fs::path& root;
  const Walk& walk;
  const std::function<bool(const std::string&)>& wanted;
  std::set<std::string> entered = {};

  // `prefix` is empty or ends with a slash.
  bool search(const std::string& prefix, int depth) {
    const fs::path folder = root / prefix;
    if (depth > walk.depth) {
      if (walk.lenient) return false;
      refuse(in_quotes(folder), " is nested more than ", walk.depth, " folders deep.");
    }
    if (!entered.insert(real_path(folder)).second) return false;
    const Listing listing = list(folder, walk.lenient);
    return std::ranges::any_of(listing.files, [&](const auto& name) { return wanted(prefix + name); }) ||
           std::ranges::any_of(listing.folders,
                               [&](const auto& name) { return search(prefix + name + "/", depth + 1); });
  }
};

}  // namespace

std::vector<std::string> subfolders_of(const fs::path& folder) { return list(folder, false).folders; }

bool any_file(const fs::path& folder, const Walk& walk,
              const std::function<bool(const std::string&)>& wanted) {
  return Walker{folder, walk, wanted}.search("", 0);
}

}  // namespace train
