#pragma once

#include "train_data/fixtures.hpp"
#include "train_demo/device_images.hpp"

namespace train {

// Floats to and from device memory of type `dtype`.
twinfuse::Buffer upload(const Device& device, const std::vector<float>& values, twinfuse::DType dtype);
std::vector<float> download(const Device& device, const void* data, twinfuse::DType dtype, std::size_t count);
std::vector<float> rounded(std::vector<float> values, twinfuse::DType dtype);

}  // namespace train
