// Finds the folders of classes among folders of images.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace train {

struct ClassFolders {
  std::filesystem::path parent = {};
  std::vector<std::string> names = {};      // Of the subfolders with images at any depth, sorted.
  std::vector<std::string> imageless = {};  // Of the others.
};

struct FolderLayout {
  ClassFolders training = {};
  std::optional<ClassFolders> test = {};
  std::vector<std::string> unused = {};  // Folders of images beside those two.
};

ClassFolders class_folders(const std::filesystem::path& parent);

// The subfolders with images that every class has, if there are two or more. The classes may then be
// splits under names that find_layout does not know.
std::vector<std::string> shared_subfolders(const ClassFolders& classes);

// Refuses a folder that has fewer than two classes, or that can be understood in two ways.
FolderLayout find_layout(const std::filesystem::path& folder);

}  // namespace train
