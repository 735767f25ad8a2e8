#include "train_demo/data/mnist.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "train_demo/data/idx.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

struct Name {
  std::string prefix = {};
  bool test = false;
  bool labels = false;

  bool operator==(const Name&) const = default;
};

std::optional<Name> parse_name(std::string_view file_name) {
  std::string rest = lower_case(file_name);
  std::ranges::replace_if(
      rest, [](char letter) { return letter == '.' || letter == '_'; }, '-');
  const auto strip = [&](std::string_view end) {
    const bool found = rest.ends_with(end);
    if (found) rest.resize(rest.size() - end.size());
    return found;
  };
  strip("-gz");
  const bool labels = strip("-labels-idx1-ubyte");
  if (!labels && !strip("-images-idx3-ubyte")) return std::nullopt;
  const bool test = strip("t10k") || strip("test");
  if (!test && !strip("train")) return std::nullopt;
  return Name{.prefix = rest, .test = test, .labels = labels};
}

struct SplitFiles {
  fs::path images;
  fs::path labels;

  const fs::path& either() const { return images.empty() ? labels : images; }
};

struct MnistFiles {
  SplitFiles training;
  SplitFiles test;
};

Images read_split(const SplitFiles& files, const char* usual_prefix) {
  if (files.images.empty() || files.labels.empty()) {
    refuse(in_quotes(files.either()), " has no ", usual_prefix,
           files.images.empty() ? "-images-idx3-ubyte" : "-labels-idx1-ubyte", " to go with it.");
  }
  Images images = read_idx_images(files.images);
  std::vector<std::int32_t> labels = read_idx_labels(files.labels);
  if (std::ssize(labels) != images.count()) {
    refuse(in_quotes(files.images), " has ", images.count(), " images, but ", in_quotes(files.labels),
           " has ", labels.size(), " labels.");
  }
  images.labels = std::move(labels);
  return images;
}

PackedImages read_mnist(const MnistFiles& files) {
  if (files.training.either().empty()) {
    refuse(in_quotes(files.test.either()), " is for testing, and has no ",
           "train-images-idx3-ubyte and train-labels-idx1-ubyte to go with it.");
  }
  PackedImages packed{.format = "MNIST-format files",
                      .training = read_split(files.training, "train"),
                      .pixels_source = in_quotes(files.training.images),
                      .labels_source = in_quotes(files.training.labels),
                      .test_source = in_quotes(files.test.images)};
  const int last_label = std::ranges::max(packed.training.labels);
  for (int label = 0; label <= last_label; ++label) packed.classes.push_back(std::to_string(label));
  if (files.test.either().empty()) return packed;

  packed.test = read_split(files.test, "t10k");
  const ImageShape shape = packed.training.shape;
  const ImageShape test_shape = packed.test.shape;
  if (test_shape.height != shape.height || test_shape.width != shape.width) {
    refuse(packed.test_source, " has images of ", test_shape.height, "x", test_shape.width, " pixels, but ",
           packed.pixels_source, " has ", shape.height, "x", shape.width, ".");
  }
  // A training set of one class is the greater fault, which the caller reports.
  if (const int label = std::ranges::max(packed.test.labels); label > last_label && last_label > 0) {
    refuse(in_quotes(files.test.labels), " has the label ", label, ", but those in ", packed.labels_source,
           " go only up to ", last_label, ".");
  }
  return packed;
}

}  // namespace

bool is_mnist_name(std::string_view file_name) { return parse_name(file_name).has_value(); }

std::vector<PackedSet> mnist_sets(const std::vector<fs::path>& files) {
  std::map<std::pair<fs::path, std::string>, MnistFiles> groups;
  for (const fs::path& path : files) {
    const std::optional<Name> name = parse_name(path.filename().native());
    if (!name) continue;
    // Kaggle and 7-Zip unpack each file into a folder of its own name.
    fs::path folder = path.parent_path();
    if (parse_name(folder.filename().native()) == name) folder = folder.parent_path();
    MnistFiles& group = groups[{folder, name->prefix}];
    SplitFiles& split = name->test ? group.test : group.training;
    fs::path& place = name->labels ? split.labels : split.images;
    // Downloads often keep a file both plain and gzipped.
    if (place.empty() || extension_of(place.native()) == "gz") place = path;
  }
  std::vector<PackedSet> sets;
  for (const auto& [key, group] : groups) {
    const SplitFiles& shown = group.training.either().empty() ? group.test : group.training;
    sets.push_back({.folder = key.first, .example = shown.either(), .read = [found = group] {
                      return read_mnist(found);
                    }});
  }
  return sets;
}

}  // namespace train
