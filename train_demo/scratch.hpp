// One buffer that holds a plan's saved buffer, and after that its workspace.
#pragma once

#include "train_demo/device.hpp"

namespace train {

inline std::size_t workspace_offset(const twinfuse::Plan& plan) {
  constexpr std::size_t kAlignment = 256;
  return (plan.saved_bytes() + kAlignment - 1) / kAlignment * kAlignment;
}

inline std::size_t scratch_bytes(const twinfuse::Plan& plan) {
  return workspace_offset(plan) + plan.workspace_bytes();
}

inline twinfuse::BufferView saved_in(const twinfuse::Buffer& scratch, const twinfuse::Plan& plan) {
  return {scratch.data(), plan.saved_bytes()};
}

inline twinfuse::BufferView workspace_in(const twinfuse::Buffer& scratch, const twinfuse::Plan& plan) {
  return {data_of<std::byte>(scratch) + workspace_offset(plan), plan.workspace_bytes()};
}

inline twinfuse::Buffer allocate_activations(const Device& device, const twinfuse::Plan& plan,
                                             const twinfuse::Shape& shape) {
  return device.allocate<std::byte>(twinfuse::element_count(shape) * twinfuse::size_of(plan.dtype()));
}

}  // namespace train
