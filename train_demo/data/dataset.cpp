#include "train_demo/data/dataset.hpp"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <system_error>

#include "train_demo/data/cifar.hpp"
#include "train_demo/data/file_index.hpp"
#include "train_demo/data/folder_layout.hpp"
#include "train_demo/data/image_file.hpp"
#include "train_demo/data/image_folder.hpp"
#include "train_demo/data/mnist.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/data/walk.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

constexpr Walk kSearch{.depth = 4, .lenient = true};

std::string_view file_name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// What to say of a file that people take for data that can be read, or null.
const char* likely_mistake(std::string_view path) {
  const auto is_among = [](std::string_view word, std::initializer_list<std::string_view> words) {
    return std::ranges::find(words, word) != words.end();
  };
  const std::string_view name = file_name_of(path);
  const std::string extension = extension_of(name);
  if (is_among(name, {"data_batch_1", "test_batch", "batches.meta", "meta"})) {
    return "is from the Python version of CIFAR, whose pickles are not read; get the binary version";
  }
  if (!is_mnist_name(name) &&
      is_among(extension, {"zip", "tar", "tgz", "gz", "bz2", "xz", "zst", "7z", "rar"})) {
    return "is an archive; unpack it first";
  }
  if (is_among(extension,
               {"csv", "parquet", "arrow", "npy", "npz", "h5", "hdf5", "mat", "pt", "pkl", "tfrecord"})) {
    return "is in a format that is not read; write its images out as PNG files, one subfolder a class";
  }
  return nullptr;
}

void check(const DataOptions& options) {
  if (options.image_size < 0 || options.image_size > kMaxInputSide) {
    refuse("The image size must be from 1 to ", kMaxInputSide, ", not ", options.image_size, ".");
  }
  if (options.channels != 0 && options.channels != 1 && options.channels != 3) {
    refuse("Images can have 1 or 3 channels, not ", options.channels, ".");
  }
  const std::string name = in_quotes(options.folder);
  std::error_code error;
  const fs::file_status status = fs::status(options.folder, error);
  if (status.type() == fs::file_type::not_found) refuse("There is no data folder ", name, ".");
  if (error) refuse(name, " cannot be reached: ", error.message(), ".");
  if (fs::is_directory(status)) return;
  const char* mistake = likely_mistake(options.folder.native());
  refuse(name, " ", mistake != nullptr ? mistake : "is a file; give the folder that holds the data", ".");
}

// A link to a disk that is not mounted may be a whole class or split. Broken links to images are named when
// they are read.
bool is_broken_link(const fs::path& path) {
  std::error_code ignored;
  return !has_image_extension(path) && fs::is_symlink(path, ignored) && !fs::exists(path, ignored);
}

// Those in the folder itself, or else those below it. The same walk finds the broken links.
std::vector<PackedSet> find_packed_sets(const fs::path& folder, std::vector<std::string>& broken_links) {
  std::vector<fs::path> files;
  any_file(folder, kSearch, [&](const std::string& file) {
    const std::string_view name = file_name_of(file);
    if (is_mnist_name(name) || is_cifar_name(name)) files.push_back(folder / file);
    if (is_broken_link(folder / file)) broken_links.push_back(in_quotes(folder / file));
    return false;
  });
  std::vector<PackedSet> sets = mnist_sets(files);
  for (PackedSet& set : cifar_sets(files)) sets.push_back(std::move(set));
  const auto is_below = [&](const PackedSet& set) { return set.folder / "" != folder / ""; };
  if (!std::ranges::all_of(sets, is_below)) {
    std::erase_if(sets, is_below);
  } else if (sets.size() == 1) {
    if (const ClassFolders images = class_folders(folder); images.names.size() > 1) {
      refuse(in_quotes(folder), " holds both folders of images, such as ", in_quotes(images.names[0]),
             ", and ", in_quotes(sets[0].example), "; give a folder that holds just one data set.");
    }
  }
  return sets;
}

[[noreturn]] void refuse_unknown(const fs::path& folder) {
  std::string hint;
  any_file(folder, kSearch, [&](const std::string& file) {
    const char* mistake = likely_mistake(file);
    // torchvision keeps the archive beside the pickles, and unpacking it again would not help.
    if (mistake != nullptr && (hint.empty() || extension_of(file_name_of(file)).empty())) {
      hint = text(" ", in_quotes(file), " ", mistake, ".");
    }
    return false;
  });
  refuse(in_quotes(folder), " holds no MNIST-format files, CIFAR binaries or folders of images.", hint);
}

Dataset open_any(const DataOptions& options, std::vector<std::string>& broken_links) {
  const fs::path& folder = options.folder;
  const std::vector<PackedSet> sets = find_packed_sets(folder, broken_links);
  if (sets.size() == 1) return open_packed(sets[0], options);
  if (sets.size() > 1) {
    std::vector<std::string> examples;
    examples.reserve(sets.size());
    for (const PackedSet& set : sets) examples.push_back(in_quotes(set.example.lexically_relative(folder)));
    refuse(in_quotes(folder), " holds several data sets, those of ", listed(examples),
           "; give a folder that holds just one.");
  }
  if (!any_file(folder, {}, [&](const std::string& file) { return looks_like_image(folder / file); })) {
    refuse_unknown(folder);
  }
  return open_image_folder(options);
}

}  // namespace

std::int64_t ImageFiles::count() const { return index_->count(); }

std::int64_t count_of(const Split& split) {
  return std::visit([](const auto& images) { return images.count(); }, split);
}

Dataset open_dataset(const DataOptions& options) {
  check(options);
  std::vector<std::string> broken_links;
  const auto sentence = [&] {
    return text("These links lead nowhere, and are left out: ", listed(broken_links), ".");
  };
  try {
    Dataset data = open_any(options, broken_links);
    if (!broken_links.empty()) data.warnings.push_back(sentence());
    return data;
  } catch (const twinfuse::Error& error) {
    if (broken_links.empty()) throw;
    throw twinfuse::Error(error.code(), text(error.what(), " ", sentence()));
  }
}

}  // namespace train
