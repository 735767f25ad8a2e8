// Labelled images, on the host and on the device.
#pragma once

#include <cstdint>
#include <vector>

#include "train_demo/device.hpp"

namespace train {

struct Images {
  ImageShape shape = {};
  std::vector<std::uint8_t> pixels = {};  // [count, H, W, C]
  std::vector<std::int32_t> labels = {};  // [count]

  std::int64_t count() const { return std::ssize(labels); }
};

// To a mean of 0 and a standard deviation of 1 over all pixels, which must not all be the same.
Normalization measure_normalization(const Images& images);

// Uniform noise with random labels.
Images random_images(std::int64_t count, const ImageShape& shape, int classes, std::uint64_t seed);

// A permutation of 0 to count - 1, the same on every machine.
std::vector<std::int32_t> shuffled_order(std::int64_t count, std::uint64_t seed, std::int64_t epoch);

// A copy on the device, still as bytes.
class DeviceImages {
 public:
  DeviceImages(const Device& device, const Images& images, const Normalization& normalization);

  // Gives the images in order and unmoved. It is valid for as long as this object.
  const Feed& feed() const { return feed_; }

 private:
  twinfuse::Buffer pixels_;
  twinfuse::Buffer labels_;
  Feed feed_;
};

}  // namespace train
