#include "train_demo/data/packed.hpp"

#include <algorithm>
#include <utility>

#include "train_demo/data/fingerprint.hpp"
#include "train_demo/data/held_out.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

template <class T>
bool all_equal(const std::vector<T>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to{}) == values.end();
}

// Removes the chosen images from `images`, in place, and returns them.
Images take_out(Images& images, const std::vector<bool>& chosen) {
  const std::int64_t bytes = images.shape.elements();
  Images taken{.shape = images.shape};
  std::int64_t kept = 0;
  for (std::int64_t i = 0; i < images.count(); ++i) {
    const auto image = images.pixels.begin() + i * bytes;
    if (chosen[i]) {
      taken.pixels.insert(taken.pixels.end(), image, image + bytes);
      taken.labels.push_back(images.labels[i]);
    } else {
      if (kept != i) std::copy_n(image, bytes, images.pixels.begin() + kept * bytes);
      images.labels[kept++] = images.labels[i];
    }
  }
  images.pixels.resize(kept * bytes);
  images.labels.resize(kept);
  return taken;
}

void convert(Images& images, int channels, const std::string& source) {
  const std::int64_t bytes = std::ssize(images.pixels) / images.shape.channels * channels;
  if (bytes > kMaxBytesInMemory) {
    refuse("In colour, the images in ", source, " take ", bytes, " bytes; the limit is ", kMaxBytesInMemory,
           ".");
  }
  images = with_channels(std::move(images), channels);
}

}  // namespace

Dataset open_packed(const PackedSet& set, const DataOptions& options) {
  PackedImages packed = set.read();
  if (all_equal(packed.training.labels)) {
    refuse("All labels in ", packed.labels_source, " are the same; training needs two classes or more.");
  }
  if (all_equal(packed.training.pixels)) {
    refuse("All pixels in ", packed.pixels_source, " are the same, so there is nothing to learn from.");
  }
  std::string description = text(packed.format, " in ", in_quotes(set.folder), ", tested on ");
  const bool lacks_test = packed.test.count() == 0;
  if (lacks_test) {
    packed.test = take_out(packed.training, held_out(packed.training.labels, options.seed, set.folder));
    description += kHeldOutDescription;
  } else {
    description += "its test images";
  }
  if (options.channels != 0) {
    convert(packed.training, options.channels, packed.pixels_source);
    convert(packed.test, options.channels, packed.test_source);
  }
  const ImageShape shape = packed.training.shape;
  if (options.image_size != 0 && (options.image_size != shape.height || options.image_size != shape.width)) {
    description += text("; this format is not resized to ", options.image_size, " pixels");
  }

  Fingerprint fingerprint(shape);
  for (const Images* images : {&packed.training, &packed.test}) {
    fingerprint.add_all(images->pixels);
    fingerprint.add_all(images->labels);
  }
  const Normalization normalization = measure_normalization(packed.training);
  return {.description = description,
          .training = std::move(packed.training),
          .test = std::move(packed.test),
          .shape = shape,
          .classes = std::move(packed.classes),
          .normalization = normalization,
          .fingerprint = fingerprint.value(),
          .held_out = lacks_test};
}

}  // namespace train
