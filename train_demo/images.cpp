#include "train_demo/images.hpp"

#include <cmath>
#include <numeric>
#include <utility>

namespace train {

Normalization measure_normalization(const Images& images) {
  const auto count = static_cast<double>(images.pixels.size());
  const double mean = std::accumulate(images.pixels.begin(), images.pixels.end(), 0.0) / count;
  double squares = 0;
  for (const std::uint8_t pixel : images.pixels) squares += (pixel - mean) * (pixel - mean);
  return {.mean = static_cast<float>(mean), .inverse_std = static_cast<float>(std::sqrt(count / squares))};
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

DeviceImages::DeviceImages(const Device& device, const Images& images, const Normalization& normalization)
    : pixels_(device.upload(images.pixels)),
      labels_(device.upload(images.labels)),
      feed_{.pixels = data_of<std::uint8_t>(pixels_),
            .labels = data_of<std::int32_t>(labels_),
            .count = images.count(),
            .shape = images.shape,
            .normalization = normalization} {}

}  // namespace train
