// The loss gradient and the optimizer of custom_trainer.cpp. Each queues one kernel on the stream.
#pragma once

#include <cuda_runtime_api.h>

#include "twinfuse/tensor.hpp"

namespace example {

// dy = y - target, in f16: the gradient of half the sum of squared errors.
cudaError_t loss_gradient(const twinfuse::TensorView& y, const twinfuse::TensorView& target,
                          const twinfuse::TensorView& dy, cudaStream_t stream);

// parameter -= rate * gradient, in f32.
cudaError_t descend(const twinfuse::TensorView& parameter, const twinfuse::TensorView& gradient, float rate,
                    cudaStream_t stream);

}  // namespace example
