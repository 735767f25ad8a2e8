#include "graph/pattern.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"

namespace twinfuse::graph {
namespace {

using Extents = std::vector<std::int64_t>;

struct PointwiseMode {
  std::string_view name;
  bool backward = false;  // It takes the gradient as dy, and the forward input as x.
  bool compares = false;
};

PointwiseMode traits(cudnnPointwiseMode_t mode) {
  static const std::map<cudnnPointwiseMode_t, PointwiseMode> modes{
      {CUDNN_POINTWISE_ADD, {"ADD"}},
      {CUDNN_POINTWISE_SUB, {"SUB"}},
      {CUDNN_POINTWISE_MUL, {"MUL"}},
      {CUDNN_POINTWISE_DIV, {"DIV"}},
      {CUDNN_POINTWISE_RELU_FWD, {"RELU"}},
      {CUDNN_POINTWISE_RELU_BWD, {"RELU_BWD", true}},
      {CUDNN_POINTWISE_SWISH_FWD, {"SWISH"}},
      {CUDNN_POINTWISE_SWISH_BWD, {"SWISH_BWD", true}},
      {CUDNN_POINTWISE_SIGMOID_FWD, {"SIGMOID"}},
      {CUDNN_POINTWISE_SIGMOID_BWD, {"SIGMOID_BWD", true}},
      {CUDNN_POINTWISE_GELU_FWD, {"GELU"}},
      {CUDNN_POINTWISE_GELU_BWD, {"GELU_BWD", true}},
      {CUDNN_POINTWISE_CMP_GT, {"CMP_GT", false, true}},
      {CUDNN_POINTWISE_CMP_GE, {"CMP_GE", false, true}},
      {CUDNN_POINTWISE_CMP_LE, {"CMP_LE", false, true}},
      {CUDNN_POINTWISE_LOGICAL_NOT, {"NOT", false, true}}};
  return modes.at(mode);
}

}  // namespace

Tensor Pattern::tensor(const Dims& dims, cudnnDataType_t type, std::optional<Source> source) {
  const auto [n, c, h, w] = dims;
  Descriptor descriptor(*cudnn_, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  descriptor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, Extents{n, c, h, w})
      .set(CUDNN_ATTR_TENSOR_STRIDES, Extents{h * w * c, 1, w * c, c})
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, ++last_uid_)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, std::int64_t{16})
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, !source)
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, source && source->kind == Source::Kind::kValue)
      .finalize();
  if (source) {
    source->uid = last_uid_;
    sources_.push_back(*source);
  }
  return {descriptor, dims};
}

Tensor Pattern::port(Port port) {
  const core::Geometry& g = op_.shape;
  // A boolean tensor has the activations' dims, and is stored eight elements to a byte.
  if (port == Port::kMask) return tensor({g.n, g.c, g.h, g.w}, CUDNN_DATA_BOOLEAN, Source{.port = port});
  const auto all = core::ports(op_);
  const Shape& shape = std::ranges::find(all, port, &core::PortInfo::port)->shape;
  const Dims dims =
      shape.size() == 1 ? Dims{1, shape[0], 1, 1} : Dims{shape[0], shape[3], shape[1], shape[2]};
  return this->port(port, dims);
}

Tensor Pattern::port(Port port, const Dims& dims) {
  return tensor(dims, gpu::cudnn_type(core::port_dtype(op_, port)), Source{.port = port});
}

Tensor Pattern::intermediate(const Dims& dims) { return tensor(dims, CUDNN_DATA_FLOAT, std::nullopt); }

std::size_t Pattern::reserve_scratch(std::size_t bytes) {
  return std::exchange(scratch_bytes_, scratch_bytes_ + core::aligned(bytes));
}

Tensor Pattern::scratch(const Dims& dims, DType dtype) {
  const std::size_t offset = reserve_scratch(dims[0] * dims[1] * dims[2] * dims[3] * size_of(dtype));
  return tensor(dims, gpu::cudnn_type(dtype),
                Source{.kind = Source::Kind::kScratch, .scratch_offset = offset});
}

Tensor Pattern::constant(float value) {
  return tensor({1, 1, 1, 1}, CUDNN_DATA_FLOAT,
                Source{.kind = Source::Kind::kValue, .value = core::bits_as<std::uint32_t>(value)});
}

Tensor Pattern::constant(std::int64_t value) {
  return tensor({1, 1, 1, 1}, CUDNN_DATA_INT64, Source{.kind = Source::Kind::kValue, .value = value});
}

void Pattern::add(std::string_view name, Descriptor& operation) {
  operations_.push_back(operation.finalize());
  name_ += core::text(name_.empty() ? "" : "+", name);
}

Descriptor Pattern::pointwise_operation(cudnnPointwiseMode_t mode) const {
  Descriptor math(*cudnn_, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  math.set(CUDNN_ATTR_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC,
           mode == CUDNN_POINTWISE_LOGICAL_NOT ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT)
      .finalize();
  return operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, math);
}

Tensor Pattern::select(const Tensor& condition, const Tensor& chosen, const Tensor& otherwise,
                       const std::optional<Tensor>& into) {
  Tensor y = into ? *into : intermediate(chosen.dims);
  add("SELECT", pointwise_operation(CUDNN_POINTWISE_BINARY_SELECT)
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, chosen.descriptor)
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, otherwise.descriptor)
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, condition.descriptor)
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.descriptor));
  return y;
}

Tensor Pattern::pointwise(cudnnPointwiseMode_t mode, const Tensor& x, const std::optional<Tensor>& b,
                          const std::optional<Tensor>& into) {
  const auto [name, backward, compares] = traits(mode);
  Tensor y = into ? *into : tensor(x.dims, compares ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT, std::nullopt);
  Descriptor node = pointwise_operation(mode);
  node.set(backward ? CUDNN_ATTR_OPERATION_POINTWISE_DYDESC : CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
           x.descriptor);
  if (b)
    node.set(backward ? CUDNN_ATTR_OPERATION_POINTWISE_XDESC : CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
             b->descriptor);
  node.set(backward ? CUDNN_ATTR_OPERATION_POINTWISE_DXDESC : CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
           y.descriptor);
  add(name, node);
  return y;
}

Tensor Pattern::scale_and_bias(const Tensor& x, Port scale, Port bias, const std::optional<Tensor>& into) {
  const Tensor scaled = pointwise(CUDNN_POINTWISE_MUL, x, port(scale));
  return pointwise(CUDNN_POINTWISE_ADD, scaled, port(bias), into);
}

Tensor Pattern::convolution_input() {
  Tensor x = port(Port::kX);
  if (!op_.prologue.affine) return x;
  return pointwise(CUDNN_POINTWISE_RELU_FWD, scale_and_bias(x, Port::kScale, Port::kBias), {});
}

// The group count follows from the filter's dims.
Descriptor Pattern::convolution() const {
  const core::Geometry& g = op_.shape;
  return Descriptor(*cudnn_, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, Extents{g.dilation_h, g.dilation_w})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Extents{g.stride_h, g.stride_w})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Extents{g.pad_top, g.pad_left})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Extents{g.pad_bottom, g.pad_right})
      .finalize();
}

void Pattern::lower_beta() { lowered_beta_offset_ = reserve_scratch(gpu::channel_vector_bytes(op_.shape.c)); }

Descriptor Pattern::variant_pack(core::Args args, void* scratch, void* workspace, Stream stream) const {
  if (lowered_beta_offset_)
    gpu::lower_beta(*cudnn_, op_, args, core::advance(scratch, *lowered_beta_offset_), stream);
  std::vector<std::int64_t> uids;
  std::vector<void*> pointers;
  for (const Source& source : sources_) {
    uids.push_back(source.uid);
    switch (source.kind) {
      case Source::Kind::kPort:
        pointers.push_back(args[source.port]);
        break;
      case Source::Kind::kScratch:
        pointers.push_back(core::advance(scratch, source.scratch_offset));
        break;
      case Source::Kind::kValue:
        pointers.push_back(const_cast<std::int64_t*>(&source.value));
    }
  }
  return Descriptor(*cudnn_, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
      .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, uids)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)
      .finalize();
}

}  // namespace twinfuse::graph
