#include <cuda_fp16.h>

#include "trainer_kernels.hpp"

namespace example {
namespace {

constexpr int kThreads = 256;

int blocks(int count) { return (count + kThreads - 1) / kThreads; }

__global__ void difference(const __half* y, const __half* target, __half* dy, int count) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) dy[i] = __hsub(y[i], target[i]);
}

__global__ void step_down(float* parameter, const float* gradient, float rate, int count) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) parameter[i] -= rate * gradient[i];
}

}  // namespace

cudaError_t loss_gradient(const twinfuse::TensorView& y, const twinfuse::TensorView& target,
                          const twinfuse::TensorView& dy, cudaStream_t stream) {
  const int count = static_cast<int>(twinfuse::element_count(y.shape));
  difference<<<blocks(count), kThreads, 0, stream>>>(static_cast<const __half*>(y.data),
                                                     static_cast<const __half*>(target.data),
                                                     static_cast<__half*>(dy.data), count);
  return cudaGetLastError();
}

cudaError_t descend(const twinfuse::TensorView& parameter, const twinfuse::TensorView& gradient, float rate,
                    cudaStream_t stream) {
  const int count = static_cast<int>(twinfuse::element_count(parameter.shape));
  step_down<<<blocks(count), kThreads, 0, stream>>>(static_cast<float*>(parameter.data),
                                                    static_cast<const float*>(gradient.data), rate, count);
  return cudaGetLastError();
}

}  // namespace example
