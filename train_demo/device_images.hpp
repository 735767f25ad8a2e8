#pragma once

#include "train_demo/data/images.hpp"
#include "train_demo/device.hpp"

namespace train {

// Images on the device, still as bytes.
class DeviceImages {
 public:
  // Room for `count`.
  DeviceImages(const Device& device, std::int64_t count, const ImageShape& shape,
               const Normalization& normalization);
  DeviceImages(const Device& device, const Images& images, const Normalization& normalization);

  // Replaces those from position `first` on, after the stream's work. It is complete on return.
  void write(const twinfuse::Context& context, const Images& images, std::int64_t first,
             twinfuse::Stream stream) const;

  // Gives the images in order and unmoved. It is valid for as long as this object.
  const Feed& feed() const { return feed_; }

 private:
  twinfuse::Buffer pixels_;
  twinfuse::Buffer labels_;
  Feed feed_;
};

}  // namespace train
