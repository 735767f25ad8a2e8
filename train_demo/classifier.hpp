// A network in eval mode.
#pragma once

#include <span>
#include <vector>

#include "train_demo/device_images.hpp"

namespace train {

class Classifier {
 public:
  // Plans. The device and the parameters' views must outlive it.
  Classifier(const Device& device, const twinfuse::Layer& network, const twinfuse::InputShape& input,
             const Normalization& normalization, std::span<const twinfuse::TensorView> parameters);

  // [count, classes], for at most one batch. `scratch` has scratch_bytes(plan()), and may serve others too.
  std::vector<float> logits(const Images& images, const twinfuse::Buffer& scratch) const;

  const twinfuse::Plan& plan() const { return plan_; }

 private:
  const Device& device_;
  twinfuse::Plan plan_;
  std::span<const twinfuse::TensorView> parameters_;
  DeviceImages bytes_;
  twinfuse::Buffer images_, labels_, logits_, state_;
};

// The position of the first largest logit. A row with a NaN predicts nothing, and gives its size.
std::size_t predicted_class(std::span<const float> logits);

}  // namespace train
