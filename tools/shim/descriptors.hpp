// Copies of cuDNN's descriptors, as values. One that was created but never set has no dimensions.
#pragma once

#include <variant>
#include <vector>

#include "shim/labels.hpp"
#include "shim/library.hpp"

namespace twinfuse::shim {

// NOLINTBEGIN(modernize-use-nullptr): it misreads the 0 in a defaulted comparison.

// Dimensions are in cuDNN's order whatever the layout: N, C, H, W, or K, C / groups, R, S.
struct TensorDescriptor {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::vector<int> dims = {}, strides = {};
  auto operator<=>(const TensorDescriptor&) const = default;
};

struct FilterDescriptor {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  cudnnTensorFormat_t format = CUDNN_TENSOR_NCHW;
  std::vector<int> dims = {};
  auto operator<=>(const FilterDescriptor&) const = default;
};

struct ConvolutionDescriptor {
  std::vector<int> pads = {}, strides = {}, dilations = {};
  cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  cudnnDataType_t compute_type = CUDNN_DATA_FLOAT;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
  int groups = 1;
  auto operator<=>(const ConvolutionDescriptor&) const = default;
};

struct ActivationDescriptor {
  cudnnActivationMode_t mode = CUDNN_ACTIVATION_IDENTITY;
  cudnnNanPropagation_t nan = CUDNN_NOT_PROPAGATE_NAN;
  std::uint64_t coefficient_bits = 0;  // A double, which as such would have no total order.
  auto operator<=>(const ActivationDescriptor&) const = default;
};

// NOLINTEND(modernize-use-nullptr)

using Descriptor =
    std::variant<TensorDescriptor, FilterDescriptor, ConvolutionDescriptor, ActivationDescriptor>;

// The label says which kind `from` is.
Descriptor read_descriptor(const Library& cudnn, ConstLabel label, const void* from);
void write_descriptor(const Library& cudnn, const Descriptor& descriptor, void* to);

}  // namespace twinfuse::shim
