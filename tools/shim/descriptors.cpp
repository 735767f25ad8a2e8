#include "shim/descriptors.hpp"

#include <bit>

namespace twinfuse::shim {
namespace {

using Extents = std::vector<int>;

TensorDescriptor read(const Library& cudnn, cudnnTensorDescriptor_t from) {
  TensorDescriptor tensor{.dims = Extents(CUDNN_DIM_MAX), .strides = Extents(CUDNN_DIM_MAX)};
  int rank = 0;
  cudnn.GetTensorNdDescriptor(from, CUDNN_DIM_MAX, &tensor.type, &rank, tensor.dims.data(),
                              tensor.strides.data());
  tensor.dims.resize(rank);
  tensor.strides.resize(rank);
  return tensor;
}

FilterDescriptor read(const Library& cudnn, cudnnFilterDescriptor_t from) {
  FilterDescriptor filter{.dims = Extents(CUDNN_DIM_MAX)};
  int rank = 0;
  cudnn.GetFilterNdDescriptor(from, CUDNN_DIM_MAX, &filter.type, &filter.format, &rank, filter.dims.data());
  filter.dims.resize(rank);
  return filter;
}

ConvolutionDescriptor read(const Library& cudnn, cudnnConvolutionDescriptor_t from) {
  constexpr int kMostAxes = CUDNN_DIM_MAX - 2;  // cuDNN refuses to be asked for more.
  ConvolutionDescriptor conv{Extents(kMostAxes), Extents(kMostAxes), Extents(kMostAxes)};
  int axes = 0;
  cudnn.GetConvolutionNdDescriptor(from, kMostAxes, &axes, conv.pads.data(), conv.strides.data(),
                                   conv.dilations.data(), &conv.mode, &conv.compute_type);
  for (Extents* each : {&conv.pads, &conv.strides, &conv.dilations}) each->resize(axes);
  cudnn.GetConvolutionMathType(from, &conv.math);
  cudnn.GetConvolutionGroupCount(from, &conv.groups);
  return conv;
}

ActivationDescriptor read(const Library& cudnn, cudnnActivationDescriptor_t from) {
  ActivationDescriptor activation;
  double coefficient = 0;
  cudnn.GetActivationDescriptor(from, &activation.mode, &activation.nan, &coefficient);
  activation.coefficient_bits = std::bit_cast<std::uint64_t>(coefficient);
  return activation;
}

void write(const Library& cudnn, const TensorDescriptor& tensor, void* to) {
  if (tensor.dims.empty()) return;
  cudnn.SetTensorNdDescriptor(static_cast<cudnnTensorDescriptor_t>(to), tensor.type, std::ssize(tensor.dims),
                              tensor.dims.data(), tensor.strides.data());
}

void write(const Library& cudnn, const FilterDescriptor& filter, void* to) {
  if (filter.dims.empty()) return;
  cudnn.SetFilterNdDescriptor(static_cast<cudnnFilterDescriptor_t>(to), filter.type, filter.format,
                              std::ssize(filter.dims), filter.dims.data());
}

void write(const Library& cudnn, const ConvolutionDescriptor& conv, void* to) {
  auto* const target = static_cast<cudnnConvolutionDescriptor_t>(to);
  if (!conv.pads.empty()) {
    cudnn.SetConvolutionNdDescriptor(target, std::ssize(conv.pads), conv.pads.data(), conv.strides.data(),
                                     conv.dilations.data(), conv.mode, conv.compute_type);
  }
  cudnn.SetConvolutionMathType(target, conv.math);
  cudnn.SetConvolutionGroupCount(target, conv.groups);
}

void write(const Library& cudnn, const ActivationDescriptor& activation, void* to) {
  cudnn.SetActivationDescriptor(static_cast<cudnnActivationDescriptor_t>(to), activation.mode, activation.nan,
                                std::bit_cast<double>(activation.coefficient_bits));
}

}  // namespace

Descriptor read_descriptor(const Library& cudnn, ConstLabel label, const void* from) {
  void* const source = const_cast<void*>(from);  // cuDNN's getters take pointers to mutable descriptors.
  switch (label) {
    case CUDNN_PARAM_WDESC:
    case CUDNN_PARAM_DWDESC:
      return read(cudnn, static_cast<cudnnFilterDescriptor_t>(source));
    case CUDNN_PARAM_CONV_DESC:
      return read(cudnn, static_cast<cudnnConvolutionDescriptor_t>(source));
    case CUDNN_PARAM_ACTIVATION_DESC:
      return read(cudnn, static_cast<cudnnActivationDescriptor_t>(source));
    default:
      return read(cudnn, static_cast<cudnnTensorDescriptor_t>(source));
  }
}

void write_descriptor(const Library& cudnn, const Descriptor& descriptor, void* to) {
  std::visit([&](const auto& held) { write(cudnn, held, to); }, descriptor);
}

}  // namespace twinfuse::shim
