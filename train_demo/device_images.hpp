#pragma once

#include "train_demo/data/images.hpp"
#include "train_demo/device.hpp"

namespace train {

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
