// The convolutions that memory bounds, each with the prologues and epilogues of a training step.
#pragma once

#include <string>
#include <vector>

#include "ops/op.hpp"

namespace bench {

struct KernelCase {
  std::string name;  // Such as "56px 128>128 3x3/1 g32 data_grad+sums".
  twinfuse::core::Op op;
};

std::vector<KernelCase> kernel_cases(std::int64_t batch, twinfuse::DType dtype,
                                     twinfuse::Activation activation);

}  // namespace bench
