#include "legacy/descriptors.hpp"

#include <array>

#include "ops/mask.hpp"

namespace twinfuse::legacy {
namespace {

cudnnMathType_t math_type(const Op& op) {
  // Anything but FMA_MATH lets f32 use TF32.
  return op.dtype == DType::kF32 && !op.tf32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH;
}

}  // namespace

TensorDescriptor activations(const gpu::Cudnn& cudnn, const core::Geometry& shape, DType dtype) {
  auto tensor = create(cudnn.CreateTensorDescriptor, cudnn.DestroyTensorDescriptor);
  cudnn.SetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NHWC, gpu::cudnn_type(dtype), narrow(shape.n),
                              narrow(shape.c), narrow(shape.h), narrow(shape.w));
  return tensor;
}

TensorDescriptor per_channel(const gpu::Cudnn& cudnn, std::int64_t channels, DType dtype) {
  return activations(cudnn, {.c = channels}, dtype);
}

TensorDescriptor bitmask(const gpu::Cudnn& cudnn, const core::Geometry& shape) {
  const std::array dims{narrow(core::round_up(shape.rows(), 32)), narrow(core::round_up(shape.c, 64) / 32),
                        1};
  auto tensor = create(cudnn.CreateTensorDescriptor, cudnn.DestroyTensorDescriptor);
  cudnn.SetTensorNdDescriptorEx(tensor.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_INT32, dims.size(), dims.data());
  return tensor;
}

TensorDescriptor sliced(const gpu::Cudnn& cudnn, const core::Geometry& shape, DType dtype,
                        const core::Slice& slice) {
  auto tensor = create(cudnn.CreateTensorDescriptor, cudnn.DestroyTensorDescriptor);
  const int pitch = slice.pitch != 0 ? slice.pitch : narrow(shape.c), line = narrow(shape.w) * pitch;
  cudnn.SetTensor4dDescriptorEx(tensor.get(), gpu::cudnn_type(dtype), narrow(shape.n), narrow(shape.c),
                                narrow(shape.h), narrow(shape.w), narrow(shape.h) * line, 1, line, pitch);
  return tensor;
}

Convolution::Convolution(const gpu::Cudnn& cudnn, const Op& op)
    : x(activations(cudnn, op.shape, op.dtype)),
      w(create(cudnn.CreateFilterDescriptor, cudnn.DestroyFilterDescriptor)),
      y(activations(cudnn, op.shape.output(), op.dtype)),
      conv(create(cudnn.CreateConvolutionDescriptor, cudnn.DestroyConvolutionDescriptor)) {
  const core::Geometry& g = op.shape;
  cudnn.SetFilter4dDescriptor(w.get(), gpu::cudnn_type(op.dtype), CUDNN_TENSOR_NHWC, narrow(g.k),
                              narrow(g.c / g.groups), g.r, g.s);
  cudnn.SetConvolution2dDescriptor(conv.get(), g.pad_top, g.pad_left, g.stride_h, g.stride_w, g.dilation_h,
                                   g.dilation_w, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
  cudnn.SetConvolutionGroupCount(conv.get(), narrow(g.groups));
  cudnn.SetConvolutionMathType(conv.get(), math_type(op));
}

}  // namespace twinfuse::legacy
