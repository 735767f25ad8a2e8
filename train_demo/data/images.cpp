#include "train_demo/data/images.hpp"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

namespace train {

Normalization measure_normalization(const Images& images) {
  const std::size_t channels = images.shape.channels;
  const std::size_t bytes = images.pixels.size();
  const double count = static_cast<double>(bytes) / static_cast<double>(channels);
  Normalization normalization;
  for (std::size_t channel = 0; channel < channels; ++channel) {
    std::array<std::int64_t, 256> histogram{};
    for (std::size_t i = channel; i < bytes; i += channels) ++histogram[images.pixels[i]];
    double sum = 0;
    for (int value = 0; value < 256; ++value) sum += static_cast<double>(histogram[value] * value);
    const double mean = sum / count;
    double squares = 0;
    for (int value = 0; value < 256; ++value) {
      squares += static_cast<double>(histogram[value]) * (value - mean) * (value - mean);
    }
    normalization.mean[channel] = static_cast<float>(mean);
    if (squares > 0) normalization.inverse_std[channel] = static_cast<float>(std::sqrt(count / squares));
  }
  return normalization;
}

Images with_channels(Images images, int channels) {
  const int own = images.shape.channels;
  if (channels == own) return images;
  const std::size_t count = images.pixels.size() / own;
  std::vector<std::uint8_t> converted(count * channels);
  for (std::size_t i = 0; i < count; ++i) {
    convert_pixel(&images.pixels[i * own], own, &converted[i * channels], channels);
  }
  images.shape.channels = channels;
  images.pixels = std::move(converted);
  return images;
}

// The grey figures are the colour ones under the luma weights.
Normalization imagenet_normalization(int channels) {
  constexpr float kWhite = 255;
  if (channels == 1) return {.mean = {0.459F * kWhite}, .inverse_std = {1 / (0.226F * kWhite), 1, 1}};
  return {.mean = {0.485F * kWhite, 0.456F * kWhite, 0.406F * kWhite},
          .inverse_std = {1 / (0.229F * kWhite), 1 / (0.224F * kWhite), 1 / (0.225F * kWhite)}};
}

Images random_images(std::int64_t count, const ImageShape& shape, int classes, std::uint64_t seed) {
  Images images{.shape = shape,
                .pixels = std::vector<std::uint8_t>(count * shape.elements()),
                .labels = std::vector<std::int32_t>(count)};
  std::int64_t index = 0;
  const auto next = [&] { return random_bits(seed, Draw::kNoise, 0, index++); };
  for (std::uint8_t& pixel : images.pixels) pixel = static_cast<std::uint8_t>(next());
  for (std::int32_t& label : images.labels) label = static_cast<std::int32_t>(next() % classes);
  return images;
}

std::vector<std::int32_t> shuffled_order(std::int64_t count, std::uint64_t seed, std::int64_t epoch) {
  std::vector<std::int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  // Not std::shuffle, whose result differs between standard libraries.
  for (std::int64_t i = count - 1; i > 0; --i) {
    std::swap(order[i], order[random_bits(seed, Draw::kShuffle, epoch, i) % (i + 1)]);
  }
  return order;
}

}  // namespace train
