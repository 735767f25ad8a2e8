#include "train_demo/data/folder_layout.hpp"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "train_demo/data/image_file.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/data/walk.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

// Test folders are preferred in this order.
enum class Role : std::uint8_t { kValidation, kTest, kTraining, kNone };

// By the words of a name, so that Train, training_set and seg_train are alike.
Role role_of(std::string_view name) {
  std::string words = text(" ", lower_case(name), " ");
  std::ranges::replace_if(
      words, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  const auto has = [&](std::initializer_list<const char*> any) {
    return std::ranges::any_of(any, [&](const char* word) { return words.find(word) != std::string::npos; });
  };
  if (has({" train ", " training "})) return Role::kTraining;
  if (has({" val ", " valid ", " validation "})) return Role::kValidation;
  return has({" test ", " testing "}) ? Role::kTest : Role::kNone;
}

bool is_for_testing(const std::string& name) { return role_of(name) < Role::kTraining; }

// Unpacking an archive often puts all of it into one more folder. The result may have no classes.
ClassFolders unwrapped(const fs::path& folder) {
  ClassFolders folders = class_folders(folder);
  for (ClassFolders inner = folders; inner.names.size() == 1;) {
    inner = class_folders(inner.parent / inner.names[0]);
    if (inner.names.size() > 1) folders = inner;
  }
  return folders;
}

std::string listed_in_quotes(std::vector<std::string> names) {
  for (std::string& name : names) name = in_quotes(name);
  return listed(names);
}

void require_two_classes(const ClassFolders& folders) {
  if (folders.names.empty()) {
    refuse("The images in ", in_quotes(folders.parent),
           " have no classes; put them into one subfolder a class.");
  }
  if (folders.names.size() == 1) {
    refuse("All images of ", in_quotes(folders.parent), " that are in a subfolder are in ",
           in_quotes(folders.names[0]), "; training needs two classes or more, each in its own subfolder.");
  }
}

// The first of the folders named for testing that has labels. Competitions leave theirs without.
void add_test_folder(const ClassFolders& top, const std::string& training_name, FolderLayout& layout) {
  std::vector<std::string> names = top.names;
  std::erase(names, training_name);
  std::ranges::stable_sort(names, {}, role_of);
  const auto is_class = [&](const std::string& name) {
    return std::ranges::binary_search(layout.training.names, name);
  };
  for (const std::string& name : names) {
    if (!layout.test && is_for_testing(name)) {
      ClassFolders folders = class_folders(top.parent / name);
      if (std::ranges::none_of(folders.names, is_class)) folders = unwrapped(folders.parent);
      if (folders.names.size() > 1 || std::ranges::any_of(folders.names, is_class)) {
        layout.test = std::move(folders);
        continue;
      }
    }
    layout.unused.push_back(name);
  }
}

}  // namespace

ClassFolders class_folders(const fs::path& parent) {
  ClassFolders folders{.parent = parent};
  for (const std::string& name : subfolders_of(parent)) {
    const fs::path folder = parent / name;
    const bool has_images =
        any_file(folder, {}, [&](const std::string& file) { return looks_like_image(folder / file); });
    (has_images ? folders.names : folders.imageless).push_back(name);
    if (std::ssize(folders.names) > kMaxClassCount) {
      refuse(in_quotes(parent), " has more than the limit of ", kMaxClassCount, " classes.");
    }
  }
  return folders;
}

std::vector<std::string> shared_subfolders(const ClassFolders& classes) {
  const auto inside = [&](const std::string& name) { return class_folders(classes.parent / name).names; };
  std::vector<std::string> shared = inside(classes.names.front());
  for (const std::string& name : classes.names) {
    if (shared.size() < 2) break;
    const std::vector<std::string> own = inside(name);
    std::erase_if(shared, [&](const std::string& each) { return std::ranges::find(own, each) == own.end(); });
  }
  if (shared.size() < 2) shared.clear();
  return shared;
}

FolderLayout find_layout(const fs::path& folder) {
  const ClassFolders top = unwrapped(folder);
  require_two_classes(top);

  // A folder called train may also be a class of vehicles, so it counts only if it has classes itself.
  std::vector<std::string> training_names;
  FolderLayout layout;
  for (const std::string& name : top.names) {
    if (role_of(name) != Role::kTraining) continue;
    if (ClassFolders inner = unwrapped(top.parent / name); inner.names.size() > 1) {
      training_names.push_back(name);
      layout.training = std::move(inner);
    }
  }
  const bool has_test_folder = std::ranges::any_of(top.names, is_for_testing);
  if (training_names.empty()) {
    if (has_test_folder && std::ranges::count(top.names, Role::kNone, role_of) == 0) {
      refuse(in_quotes(top.parent), " has the splits ", listed_in_quotes(top.names),
             ", but no training folder with one subfolder for each of two classes or more.");
    }
    return {.training = top};
  }
  if (training_names.size() > 1) {
    refuse(in_quotes(top.parent), " has several training folders, ", listed_in_quotes(training_names),
           "; give the one to use.");
  }
  if (!has_test_folder) {
    refuse(in_quotes(top.parent / training_names[0]), " may be the training split, or one of the classes ",
           listed_in_quotes(top.names), "; give that folder itself if it is the split, or else rename it.");
  }
  add_test_folder(top, training_names[0], layout);
  return layout;
}

}  // namespace train
