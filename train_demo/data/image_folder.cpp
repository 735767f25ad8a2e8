#include "train_demo/data/image_folder.hpp"

#include <algorithm>
#include <system_error>
#include <utility>

#include "train_demo/data/file_index.hpp"
#include "train_demo/data/fingerprint.hpp"
#include "train_demo/data/folder_layout.hpp"
#include "train_demo/data/held_out.hpp"
#include "train_demo/data/image_file.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/data/walk.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using Index = ImageFiles::Index;

constexpr int kUsualSide = 224;
constexpr std::int64_t kSampledFiles = 64;

Index list_files(const ClassFolders& folders, const ClassFolders& training) {
  Index index{.folder = folders.parent};
  for (const std::string& name : folders.names) {
    const fs::path folder = folders.parent / name;
    const auto found = std::ranges::lower_bound(training.names, name);
    if (found == training.names.end() || *found != name) {
      refuse(in_quotes(folder), " is a class that has no images in ", in_quotes(training.parent), ".");
    }
    const std::string prefix = name + "/";
    any_file(folder, {}, [&](const std::string& file) {
      if (!looks_like_image(folder / file)) return false;
      if (index.count() == kMaxImageCount) {
        refuse(in_quotes(folders.parent), " has more than the limit of ", kMaxImageCount, " images.");
      }
      index.add(prefix + file, static_cast<std::int32_t>(found - training.names.begin()));
      return false;
    });
  }
  return index;
}

// Removes the chosen files from `index` and returns them.
Index take_out(Index& index, const std::vector<bool>& chosen) {
  Index kept{.folder = index.folder};
  Index taken{.folder = index.folder};
  kept.names.reserve(index.names.size());
  for (std::int64_t i = 0; i < index.count(); ++i)
    (chosen[i] ? taken : kept).add(index.name(i), index.labels[i]);
  index = std::move(kept);
  return taken;
}

// Of the readable ones among evenly spaced files. Refuses the folder if there are none.
std::vector<Size> sample_sizes(const Index& index) {
  const std::int64_t samples = std::min(index.count(), kSampledFiles);
  std::vector<Size> sizes;
  std::string example;
  for (std::int64_t i = 0; i < samples; ++i) {
    const fs::path path = index.path(i * index.count() / samples);
    try {
      sizes.push_back(ImageFile(path).size());
    } catch (const BadImage& error) {
      if (example.empty()) example = text(in_quotes(path), ", ", error.what());
    }
  }
  if (sizes.empty()) {
    refuse("None of ", samples, " images tried in ", in_quotes(index.folder), " can be read; as for ",
           example, ".");
  }
  return sizes;
}

// Such a class would be neither learnt nor tested, and the accuracy would not show it.
void refuse_unreadable_classes(const Index& index, const ClassFolders& classes) {
  for (auto first = index.labels.begin(); first != index.labels.end();) {
    const auto end = std::upper_bound(first, index.labels.end(), *first);
    std::string example;
    const auto is_readable = [&](const std::int32_t& label) {
      const fs::path path = index.path(&label - index.labels.data());
      try {
        return ImageFile(path).size().width > 0;
      } catch (const BadImage& error) {
        example = text(in_quotes(path), ", ", error.what());
        return false;
      }
    };
    if (std::none_of(first, end, is_readable)) {
      refuse("No image of the class ", in_quotes(classes.names[*first]), " can be read; as for ", example,
             ". Convert them to JPEG or PNG, or move the folder away.");
    }
    first = end;
  }
}

ImageShape choose_shape(const std::vector<Size>& sizes, const DataOptions& options) {
  Size size = sizes[0];
  if (options.model_shape.height != 0) {
    size = {.width = options.model_shape.width, .height = options.model_shape.height};
  } else if (options.image_size != 0) {
    size = {options.image_size, options.image_size};
  } else if (std::ranges::count(sizes, size) != std::ssize(sizes) ||
             std::max(size.width, size.height) > kUsualSide) {
    size = {kUsualSide, kUsualSide};
  }
  return {.height = size.height, .width = size.width, .channels = options.channels == 1 ? 1 : 3};
}

// Sizes stand in for the contents, which would take an epoch to read.
void add_files(const Index& index, Fingerprint& fingerprint) {
  fingerprint.add_all(index.names);
  fingerprint.add_all(index.labels);
  std::error_code ignored;
  for (std::int64_t i = 0; i < index.count(); ++i) fingerprint.add(fs::file_size(index.path(i), ignored));
}

std::string describe(const FolderLayout& layout) {
  std::string description = text("image folders in ", in_quotes(layout.training.parent), ", tested on ",
                                 layout.test ? in_quotes(layout.test->parent) : kHeldOutDescription);
  const auto mention = [&](const char* remark, std::vector<std::string> names) {
    for (std::string& name : names) name = in_quotes(name);
    if (!names.empty()) description += text("; ", remark, ": ", listed(names));
  };
  mention("not used", layout.unused);
  mention("without images, so not a class", layout.training.imageless);
  return description;
}

std::vector<std::string> warnings_of(const ClassFolders& classes) {
  const std::vector<std::string> shared = shared_subfolders(classes);
  if (shared.empty()) return {};
  return {
      printable(text("The classes ", listed(classes.names), " all hold the same subfolders, ", listed(shared),
                     ". If those are the real classes, rename the folders above them to train and test, or "
                     "give one of them to --data."))};
}

}  // namespace

Dataset open_image_folder(const DataOptions& options) {
  const FolderLayout layout = find_layout(options.folder);
  Index training = list_files(layout.training, layout.training);
  const ImageShape shape = choose_shape(sample_sizes(training), options);
  refuse_unreadable_classes(training, layout.training);
  Index test = layout.test ? list_files(*layout.test, layout.training)
                           : take_out(training, held_out(training.labels, options.seed, training.folder));
  if (layout.test) sample_sizes(test);

  Fingerprint fingerprint({});  // Without the shape, as the files can be read at any.
  add_files(training, fingerprint);
  add_files(test, fingerprint);
  std::vector<std::string> classes = layout.training.names;
  for (std::string& name : classes) name = printable(name);
  return {.description = describe(layout),
          .training = ImageFiles(std::make_shared<const Index>(std::move(training))),
          .test = ImageFiles(std::make_shared<const Index>(std::move(test))),
          .shape = shape,
          .classes = std::move(classes),
          .normalization = imagenet_normalization(shape.channels),
          .fingerprint = fingerprint.value(),
          .held_out = !layout.test,
          .warnings = warnings_of(layout.training)};
}

}  // namespace train
