#include "train_demo/device_images.hpp"

namespace train {

DeviceImages::DeviceImages(const Device& device, std::int64_t count, const ImageShape& shape,
                           const Normalization& normalization)
    : pixels_(device.allocate<std::uint8_t>(count * shape.elements())),
      labels_(device.allocate<std::int32_t>(count)),
      feed_{.pixels = data_of<std::uint8_t>(pixels_),
            .labels = data_of<std::int32_t>(labels_),
            .count = count,
            .shape = shape,
            .normalization = normalization} {}

DeviceImages::DeviceImages(const Device& device, const Images& images, const Normalization& normalization)
    : DeviceImages(device, images.count(), images.shape, normalization) {
  write(device.context, images, 0, device.queue->stream());
}

void DeviceImages::write(const twinfuse::Context& context, const Images& images, std::int64_t first,
                         twinfuse::Stream stream) const {
  context.copy(data_of<std::uint8_t>(pixels_) + first * feed_.shape.elements(), images.pixels.data(),
               images.pixels.size(), stream);
  context.copy(data_of<std::int32_t>(labels_) + first, images.labels.data(),
               images.labels.size() * sizeof(std::int32_t), stream);
}

}  // namespace train
