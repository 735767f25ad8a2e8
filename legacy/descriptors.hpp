// The legacy API's descriptors. Tensors and filters are NHWC.
#pragma once

#include "legacy/ops.hpp"

namespace twinfuse::legacy {

using TensorDescriptor = gpu::Owned<cudnnTensorDescriptor_t>;

TensorDescriptor activations(const gpu::Cudnn& cudnn, const core::Geometry& shape, DType dtype);
TensorDescriptor per_channel(const gpu::Cudnn& cudnn, std::int64_t channels, DType dtype);
TensorDescriptor bitmask(const gpu::Cudnn& cudnn, const core::Geometry& shape);
// Its strides are those of the whole tensor. It starts at the slice's first channel.
TensorDescriptor sliced(const gpu::Cudnn& cudnn, const core::Geometry& shape, DType dtype,
                        const core::Slice& slice);

// Layers refuse tensors of 2^31 elements or more, so every extent fits.
inline int narrow(std::int64_t extent) { return static_cast<int>(extent); }

template <class Handle, class Destroy>
gpu::Owned<Handle> create(const gpu::CudnnFunction<cudnnStatus_t(Handle*)>& make, const Destroy& destroy) {
  Handle handle = nullptr;
  make(&handle);
  return gpu::own(handle, destroy);
}

// Null if the API lacks it.
gpu::Owned<cudnnActivationDescriptor_t> activation(const gpu::Cudnn& cudnn, Activation function);
inline auto relu(const gpu::Cudnn& cudnn) { return activation(cudnn, Activation::kRelu); }

// A convolution's four descriptors, which also serve for dx, dw and dy.
struct Convolution {
  Convolution(const gpu::Cudnn& cudnn, const Op& op);

  TensorDescriptor x;
  gpu::Owned<cudnnFilterDescriptor_t> w;
  TensorDescriptor y;
  gpu::Owned<cudnnConvolutionDescriptor_t> conv;
};

}  // namespace twinfuse::legacy
