#include "fixtures.hpp"

#include "train_demo/half.hpp"

namespace train {

twinfuse::Buffer upload(const Device& device, const std::vector<float>& values, twinfuse::DType dtype) {
  return with_host_type(
      dtype, [&]<class T>(T) { return device.upload(std::vector<T>(values.begin(), values.end())); });
}

std::vector<float> download(const Device& device, const void* data, twinfuse::DType dtype,
                            std::size_t count) {
  return with_host_type(dtype, [&]<class T>(T) {
    const std::vector<T> values = device.read<T>(data, count);
    return std::vector<float>(values.begin(), values.end());
  });
}

std::vector<float> rounded(std::vector<float> values, twinfuse::DType dtype) {
  with_host_type(dtype, [&]<class T>(T) {
    for (float& value : values) value = static_cast<float>(T(value));
  });
  return values;
}

}  // namespace train
