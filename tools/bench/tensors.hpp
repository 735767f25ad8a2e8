#pragma once

#include <string_view>
#include <vector>

#include "train_demo/device.hpp"

namespace bench {

// Dense tensors on a device, which live as long as this does.
class Tensors {
 public:
  explicit Tensors(const train::Device& device) : device_(device) {}

  twinfuse::TensorView zeros(const twinfuse::Shape& shape, twinfuse::DType dtype);
  // Uniform around zero, with that standard deviation.
  twinfuse::TensorView random(const twinfuse::Shape& shape, twinfuse::DType dtype, float deviation = 1);
  // PyTorch's initial values. Conv and linear weights are in `weight_type`, and the rest in f32.
  std::vector<twinfuse::TensorView> parameters(const twinfuse::Layer& layer, twinfuse::DType weight_type);
  // Like `parameters`, with a default view for each one that `wanted` turns down.
  std::vector<twinfuse::TensorView> gradients(const twinfuse::Layer& layer, twinfuse::DType weight_type,
                                              bool (*wanted)(const twinfuse::ParameterInfo&));

  // Fails unless a timed result begins with finite values that are not all zero.
  void require_computed(std::string_view name, const twinfuse::TensorView& view) const;

 private:
  const train::Device& device_;
  std::vector<twinfuse::Buffer> buffers_;
};

bool is_conv_weight(const twinfuse::ParameterInfo& info);

}  // namespace bench
