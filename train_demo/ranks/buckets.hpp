#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "train_demo/ranks/ranks.hpp"

namespace train {

// Sums gradients over the ranks in a few large pieces, each as soon as the backward pass has filled it.
// The pieces start in one fixed order, since ranks that tuned differently finish gradients in different ones.
class GradientBuckets {
 public:
  // Those of one type lie in one buffer, in their order and with only padding between them.
  GradientBuckets(std::span<const twinfuse::TensorView> gradients, Reducer& reducer);

  void begin_pass();
  void on_gradient(std::size_t position);

 private:
  struct Bucket {
    twinfuse::DType dtype = twinfuse::DType::kF32;
    std::byte* begin = nullptr;
    std::byte* end = nullptr;
    std::vector<std::size_t> positions = {};
  };

  Reducer& reducer_;
  std::vector<Bucket> buckets_;
  std::vector<bool> ready_;  // By position.
  std::size_t started_ = 0;
};

}  // namespace train
