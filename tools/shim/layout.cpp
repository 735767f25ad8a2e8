#include "shim/layout.hpp"

#include <limits>

#include "ops/mask.hpp"
#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

using core::Port;

template <class Extents>
std::string dims_text(const Extents& dims) {
  return core::shape_text(Shape(dims.begin(), dims.end()));
}

// In cuDNN's order.
std::string dims_text(std::int64_t n, std::int64_t h, std::int64_t w, std::int64_t c) {
  return core::shape_text({n, c, h, w});
}

DType dtype_of(cudnnDataType_t type, ConstLabel label) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    if (gpu::cudnn_type(dtype) == type) return dtype;
  }
  not_supported(name(label), " has data type ", static_cast<int>(type),
                "; it must be HALF, BFLOAT16 or FLOAT.");
}

// A filter gets the strides that its format stands for.
TensorDescriptor described_tensor(const ConstPack& pack, const TensorLabels& labels) {
  const ConstLabel label = labels.descriptor;
  if (!pack.descriptors.contains(label))
    bad_param(name(label), " is not set, and ", name(labels.pointer), " needs it.");
  const Descriptor& descriptor = pack.descriptors.at(label);
  const auto* filter = std::get_if<FilterDescriptor>(&descriptor);
  TensorDescriptor tensor = filter != nullptr ? TensorDescriptor{filter->type, filter->dims}
                                              : std::get<TensorDescriptor>(descriptor);
  if (tensor.dims.empty())
    bad_param(name(label), " was given a descriptor that had been created but not yet set.");
  double count = 1;
  for (const int extent : tensor.dims) count *= extent;
  if (count < 1) bad_param(name(label), " is ", dims_text(tensor.dims), ", which has no elements.");
  if (count > std::numeric_limits<int>::max())
    not_supported(name(label), " is ", dims_text(tensor.dims),
                  "; a tensor must have fewer than 2^31 elements.");
  if (filter == nullptr || tensor.dims.size() != 4) return tensor;
  if (filter->format == CUDNN_TENSOR_NCHW_VECT_C)
    not_supported(name(label), " is vectorized; it must be NHWC or NCHW.");
  const int c = tensor.dims[1], r = tensor.dims[2], s = tensor.dims[3];
  tensor.strides = filter->format == CUDNN_TENSOR_NHWC ? std::vector{r * s * c, 1, s * c, c}
                                                       : std::vector{c * r * s, r * s, s, 1};
  return tensor;
}

std::int64_t count_of(const TensorDescriptor& tensor) {
  return element_count(Shape(tensor.dims.begin(), tensor.dims.end()));
}

Layout shaped(const TensorDescriptor& tensor, Port port, ConstLabel label) {
  const std::vector<int>&dims = tensor.dims, &strides = tensor.strides;
  if (port == Port::kMask) {
    if (tensor.type != CUDNN_DATA_INT32) bad_param(name(label), " must have the data type INT32.");
    return {DType::kU8, {1, 1, 1, count_of(tensor) * 4}};
  }
  const DType dtype = dtype_of(tensor.type, label);
  if (core::is_per_channel(port)) {
    if (dims.size() < 2 || dims[1] != count_of(tensor)) {
      bad_param(name(label), " is ", dims_text(dims),
                "; it must be [1, C, 1, 1], in that order for NHWC too.");
    }
    return {dtype, {1, 1, 1, dims[1]}, {0, 0, 0, strides[1]}};
  }
  if (dims.size() != 4) bad_param(name(label), " is ", dims_text(dims), "; it must have four dimensions.");
  return {dtype, {dims[0], dims[2], dims[3], dims[1]}, {strides[0], strides[2], strides[3], strides[1]}};
}

void check_mask(const Layout& layout, const core::Op& op, const core::PortInfo& wanted) {
  if (layout.extents[3] == wanted.shape[0]) return;
  bad_param("CUDNN_PARAM_ACTIVATION_BITMASK_DESC has ", layout.extents[3] / 4,
            " words; for this CUDNN_PARAM_XDESC it must be ",
            core::shape_text({core::round_up(op.shape.rows(), 32), core::round_up(op.shape.c, 64) / 32, 1}),
            ".");
}

void check_vector(const ConstPack& pack, const Layout& layout, const core::PortInfo& wanted,
                  ConstLabel label) {
  if (layout.extents[3] != wanted.shape[0])
    bad_param(name(label), " has ", layout.extents[3], " channels, but the op has ", wanted.shape[0],
              " there.");
  if (wanted.port > Port::kZBias && layout.dtype != DType::kF32)
    not_supported(name(label), " is ", to_string(layout.dtype),
                  "; statistics and their parameters must be f32.");
  const int mode = pack.value(CUDNN_PARAM_BN_MODE);
  if (mode != CUDNN_BATCHNORM_SPATIAL && mode != CUDNN_BATCHNORM_SPATIAL_PERSISTENT) {
    bad_param("CUDNN_PARAM_BN_MODE is ", mode == 0 ? "PER_ACTIVATION, its default" : core::text(mode),
              "; set it to CUDNN_BATCHNORM_SPATIAL or CUDNN_BATCHNORM_SPATIAL_PERSISTENT.");
  }
}

void check_tensor(const Layout& layout, const core::Op& op, const core::PortInfo& wanted, ConstLabel label) {
  const Shape& shape = wanted.shape;
  const auto [n, h, w, c] = layout.extents;
  if (Shape{n, h, w, c} != shape) {
    bad_param(name(label), " is ", dims_text(n, h, w, c), ", but ",
              op.is_convolution() ? "CUDNN_PARAM_XDESC, the filter and CUDNN_PARAM_CONV_DESC make it "
                                  : "CUDNN_PARAM_XDESC is ",
              dims_text(shape[0], shape[1], shape[2], shape[3]), ".");
  }
  if (layout.dtype != wanted.dtype)
    not_supported(name(label), " is ", to_string(layout.dtype), ", but CUDNN_PARAM_XDESC is ",
                  to_string(wanted.dtype), ".");
}

}  // namespace

bool Layout::is_dense() const {
  std::int64_t dense = 1;
  for (int axis = 3; axis >= 0; dense *= extents[axis--]) {
    if (extents[axis] > 1 && strides[axis] != dense) return false;
  }
  return true;
}

void Layout::flip() {
  for (const int axis : {1, 2}) {
    origin += (extents[axis] - 1) * strides[axis];
    strides[axis] = -strides[axis];
  }
}

Layout layout_of(const ConstPack& pack, Port port) {
  const TensorLabels& labels = labels_of(port);
  Layout layout = shaped(described_tensor(pack, labels), port, labels.descriptor);
  const int placeholder = pack.value(labels.placeholder);
  if (placeholder < CUDNN_PTR_NULL || placeholder > CUDNN_PTR_16B_ALIGNED)
    bad_param(name(labels.placeholder), " is ", placeholder,
              ", which is no cudnnFusedOpsPointerPlaceHolder_t.");
  const std::size_t element = port == Port::kMask ? sizeof(std::int32_t) : size_of(layout.dtype);
  layout.alignment = placeholder == CUDNN_PTR_16B_ALIGNED ? 16 : element;
  return layout;
}

Layout checked_layout(const ConstPack& pack, const core::Op& op, const core::PortInfo& wanted) {
  const Layout layout = layout_of(pack, wanted.port);
  const ConstLabel label = labels_of(wanted.port).descriptor;
  if (wanted.port == Port::kMask) {
    check_mask(layout, op, wanted);
  } else if (core::is_per_channel(wanted.port)) {
    check_vector(pack, layout, wanted, label);
  } else {
    check_tensor(layout, op, wanted, label);
  }
  return layout;
}

}  // namespace twinfuse::shim
