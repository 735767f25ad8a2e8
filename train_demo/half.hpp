// The host's types for a tensor's elements.
#pragma once

#include <Eigen/Core>

#include "twinfuse/tensor.hpp"

namespace train {

// Calls `work` with a value of the host's type for f16, bf16 or f32.
template <class Work>
auto with_host_type(twinfuse::DType dtype, const Work& work) {
  if (dtype == twinfuse::DType::kF16) return work(Eigen::half{});
  if (dtype == twinfuse::DType::kBF16) return work(Eigen::bfloat16{});
  return work(float{});
}

}  // namespace train
