#include "train_demo/device_images.hpp"

namespace train {

DeviceImages::DeviceImages(const Device& device, const Images& images, const Normalization& normalization)
    : pixels_(device.upload(images.pixels)),
      labels_(device.upload(images.labels)),
      feed_{.pixels = data_of<std::uint8_t>(pixels_),
            .labels = data_of<std::int32_t>(labels_),
            .count = images.count(),
            .shape = images.shape,
            .normalization = normalization} {}

}  // namespace train
