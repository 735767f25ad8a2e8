// The legacy API's descriptors. Tensors and filters are NHWC.
#pragma once

#include "legacy/ops.hpp"

namespace twinfuse::legacy {

using TensorDescriptor = gpu::Owned<cudnnTensorDescriptor_t>;

TensorDescriptor activations(const gpu::Cudnn& cudnn, const core::Geometry& shape, DType dtype);
TensorDescriptor per_channel(const gpu::Cudnn& cudnn, std::int64_t channels, DType dtype);
TensorDescriptor bitmask(const gpu::Cudnn& cudnn, const core::Geometry& shape);
gpu::Owned<cudnnActivationDescriptor_t> activation(const gpu::Cudnn& cudnn, cudnnActivationMode_t mode);
inline auto relu(const gpu::Cudnn& cudnn) { return activation(cudnn, CUDNN_ACTIVATION_RELU); }

// A convolution's four descriptors, which also serve for dx, dw and dy.
struct Convolution {
  Convolution(const gpu::Cudnn& cudnn, const Op& op);

  TensorDescriptor x;
  gpu::Owned<cudnnFilterDescriptor_t> w;
  TensorDescriptor y;
  gpu::Owned<cudnnConvolutionDescriptor_t> conv;
};

}  // namespace twinfuse::legacy
