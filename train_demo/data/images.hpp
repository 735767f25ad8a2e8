// Labelled images in the host's memory.
#pragma once

#include <cstdint>
#include <vector>

#include "train_demo/step_math.hpp"

namespace train {

struct Images {
  ImageShape shape = {};
  std::vector<std::uint8_t> pixels = {};  // [count, H, W, C]
  std::vector<std::int32_t> labels = {};  // [count]

  std::int64_t count() const { return std::ssize(labels); }
};

// To a mean of 0 and a standard deviation of 1 in each channel.
Normalization measure_normalization(const Images& images);

Normalization imagenet_normalization(int channels);

// Between grey and colour, with the luma weights of JPEG and Pillow.
inline void convert_pixel(const std::uint8_t* from, int from_channels, std::uint8_t* to, int to_channels) {
  if (to_channels == 3) {
    for (int channel = 0; channel < 3; ++channel) to[channel] = from[from_channels == 3 ? channel : 0];
  } else {
    *to = from_channels == 1 ? *from : (299 * from[0] + 587 * from[1] + 114 * from[2] + 500) / 1000;
  }
}

Images with_channels(Images images, int channels);

// Uniform noise with random labels.
Images random_images(std::int64_t count, const ImageShape& shape, int classes, std::uint64_t seed);

// A permutation of 0 to count - 1, the same on every machine.
std::vector<std::int32_t> shuffled_order(std::int64_t count, std::uint64_t seed, std::int64_t epoch);

}  // namespace train
