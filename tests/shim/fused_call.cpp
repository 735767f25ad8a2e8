#include "shim/fused_call.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/text.hpp"
#include "ops/mask.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;
using core::Port;

constexpr std::size_t kMargin = 256;
constexpr std::uint8_t kUntouched = 0xff;

bool is_filter(Port port) { return port == kW || port == kDw; }

// Both are in cuDNN's order.
std::vector<int> strides_of(const std::vector<int>& dims, Form form) {
  const int c = dims[1], h = dims[2], w = dims[3];
  if (form == Form::kNchw) return {c * h * w, h * w, w, 1};
  const int row = w * c + (form == Form::kPaddedRows ? 8 : 0);
  return {h * row, 1, row, c};
}

}  // namespace

FusedCall::FusedCall(Site& site, const Case& of) : site_(site), case_(of), inputs_(inputs_of(of)) {
  const auto op = static_cast<cudnnFusedOps_t>(of.op);
  EXPECT_EQ(site.shim.create_const_pack(&constants_, op), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(site.shim.create_variant_pack(&variants_, op), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(site.shim.create_plan(&plan_, op), CUDNN_STATUS_SUCCESS);
  constant(CUDNN_PARAM_BN_MODE, CUDNN_BATCHNORM_SPATIAL_PERSISTENT);
  for (const Port port : of.ports) add_tensor(port);
  if (of.relu) activation(CUDNN_ACTIVATION_RELU);
  if (of.op < 2) add_convolution();
  if (of.op == 2 || of.op == 3 || of.op == 6) scalar(CUDNN_SCALAR_DOUBLE_BN_EPSILON, kEps);
  if (of.op == 2) {
    scalar(CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT, kValueCount);
    scalar(CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR, kMomentum);
  }
  reset();
}

FusedCall::~FusedCall() {
  site_.shim.destroy_plan(plan_);
  site_.shim.destroy_variant_pack(variants_);
  site_.shim.destroy_const_pack(constants_);
}

void FusedCall::constant(shim::ConstLabel label, const void* value) {
  EXPECT_EQ(site_.shim.set_constant(constants_, label, value), CUDNN_STATUS_SUCCESS) << site_.take_log();
}

void FusedCall::variant(shim::VariantLabel label, void* value) {
  EXPECT_EQ(site_.shim.set_variant(variants_, label, value), CUDNN_STATUS_SUCCESS) << site_.take_log();
}

// Each descriptor is destroyed before the plan is made, so the pack has to hold a copy.
void FusedCall::describe(shim::ConstLabel label, cudnnDataType_t type, const std::vector<int>& dims,
                         Form form) {
  const gpu::Cudnn& cudnn = site_.cudnn;
  const cudnnTensorFormat_t format = form == Form::kNchw ? CUDNN_TENSOR_NCHW : CUDNN_TENSOR_NHWC;
  if (label == CUDNN_PARAM_WDESC || label == CUDNN_PARAM_DWDESC) {
    cudnnFilterDescriptor_t filter = nullptr;
    cudnn.CreateFilterDescriptor(&filter);
    cudnn.SetFilter4dDescriptor(filter, type, format, dims[0], dims[1], dims[2], dims[3]);
    return constant(label, gpu::own(filter, cudnn.DestroyFilterDescriptor).get());
  }
  cudnnTensorDescriptor_t tensor = nullptr;
  cudnn.CreateTensorDescriptor(&tensor);
  if (form == Form::kPaddedRows) {
    site_.accessors.SetTensorNdDescriptor(tensor, type, 4, dims.data(), strides_of(dims, form).data());
  } else if (!dims.empty()) {
    cudnn.SetTensorNdDescriptorEx(tensor, format, type, std::ssize(dims), dims.data());
  }
  constant(label, gpu::own(tensor, cudnn.DestroyTensorDescriptor).get());
}

void FusedCall::activation(cudnnActivationMode_t mode) {
  cudnnActivationDescriptor_t function = nullptr;
  site_.cudnn.CreateActivationDescriptor(&function);
  site_.cudnn.SetActivationDescriptor(function, mode, CUDNN_NOT_PROPAGATE_NAN, 0);
  constant(CUDNN_PARAM_ACTIVATION_DESC, gpu::own(function, site_.cudnn.DestroyActivationDescriptor).get());
}

void FusedCall::add_convolution() {
  const gpu::Cudnn& cudnn = site_.cudnn;
  const core::Geometry& g = case_.shape;
  cudnnConvolutionDescriptor_t conv = nullptr;
  cudnn.CreateConvolutionDescriptor(&conv);
  cudnn.SetConvolution2dDescriptor(conv, g.pad_top, g.pad_left, g.stride_h, g.stride_w, g.dilation_h,
                                   g.dilation_w, case_.flipped ? CUDNN_CONVOLUTION : CUDNN_CROSS_CORRELATION,
                                   CUDNN_DATA_FLOAT);
  cudnn.SetConvolutionGroupCount(conv, static_cast<int>(g.groups));
  cudnn.SetConvolutionMathType(conv, CUDNN_TENSOR_OP_MATH);
  constant(CUDNN_PARAM_CONV_DESC, gpu::own(conv, cudnn.DestroyConvolutionDescriptor).get());
}

void FusedCall::add_tensor(Port port) {
  const shim::TensorLabels& labels = shim::labels_of(port);
  const Shape shape = shape_of(case_, port);
  const int n = shape[0], h = shape[1], w = shape[2], c = shape[3];
  Memory& memory = memory_[port];
  std::size_t bytes = 0;
  if (port == kMask) {
    const int rows = core::round_up(n * h * w, 32), words = core::round_up(c, 64) / 32;
    describe(labels.descriptor, CUDNN_DATA_INT32, {rows, words, 1});
    for (int i = 0; i < n * h * w * c; ++i)
      memory.places.push_back(core::mask_position(core::Gate::kLegacyWords, rows, c, i / c, i % c));
    bytes = sizeof(std::int32_t) * rows * words;
  } else {
    memory.dtype = port <= kDw      ? case_.dtype
                   : port <= kZBias ? case_.scale_dtype.value_or(case_.dtype)
                                    : DType::kF32;
    const bool packed = case_.form == Form::kPaddedRows && (is_filter(port) || core::is_per_channel(port));
    const Form form = packed ? Form::kNhwc : case_.form;
    describe(labels.descriptor, gpu::cudnn_type(memory.dtype), {n, c, h, w}, form);
    const std::vector<int> steps = strides_of({n, c, h, w}, form);
    for (int i = 0; i < n * h * w * c; ++i)
      memory.places.push_back(i / c / w / h * steps[0] + i % c * steps[1] + i / c / w % h * steps[2] +
                              i / c % w * steps[3]);
    bytes = size_of(memory.dtype) * n * steps[0];
  }
  memory.start = kMargin + (case_.aligned ? 0 : port == kMask ? sizeof(std::int32_t) : size_of(memory.dtype));
  memory.buffer = site_.device->allocate(memory.start + bytes + kMargin);
  constant(labels.placeholder, case_.aligned ? CUDNN_PTR_16B_ALIGNED : CUDNN_PTR_ELEM_ALIGNED);
  variant(labels.pointer, pointer(port));
}

void* FusedCall::pointer(Port port) const {
  return core::advance(memory_.at(port).buffer.data(), memory_.at(port).start);
}

void FusedCall::take_input(Port port, const FusedCall& from) {
  inputs_.at(port) = outputs_of(from.case_, from.inputs_).at(port);
  memory_.erase(port);
  variant(shim::labels_of(port).pointer, from.pointer(port));
}

std::vector<std::uint8_t> FusedCall::first_bytes(Port port) const {
  const Memory& memory = memory_.at(port);
  std::vector<std::uint8_t> bytes(memory.buffer.bytes(), kUntouched);
  for (std::size_t i = 0; inputs_.contains(port) && i < memory.places.size(); ++i) {
    const std::int64_t place = memory.places[i];
    const double value = inputs_.at(port)[i];
    if (port != kMask) core::store(&bytes[memory.start], memory.dtype, place, value);
    if (port == kMask && value == 0) bytes[memory.start + place / 8] ^= 1U << place % 8;
  }
  return bytes;
}

void FusedCall::reset() {
  for (const auto& [port, memory] : memory_)
    site_.device->copy(memory.buffer.data(), first_bytes(port).data(), memory.buffer.bytes(), site_.stream);
}

void FusedCall::overwrite(Port input, Port output) {
  const Buffer& shared = memory_.at(output).buffer;
  site_.device->copy(shared.data(), first_bytes(input).data(), shared.bytes(), site_.stream);
  variant(shim::labels_of(input).pointer, pointer(output));
}

cudnnStatus_t FusedCall::make() {
  const cudnnStatus_t status = site_.shim.make_plan(site_.handle, plan_, constants_, &workspace_bytes_);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  const std::size_t start = case_.aligned ? 0 : 4;
  workspace_ = site_.device->allocate(start + workspace_bytes_ + kMargin);
  site_.device->fill(workspace_.data(), kUntouched, workspace_.bytes(), site_.stream);
  variant(CUDNN_PTR_WORKSPACE, core::advance(workspace_.data(), start));
  scalar(CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, workspace_bytes_);
  return status;
}

cudnnStatus_t FusedCall::execute() { return site_.shim.execute(site_.handle, plan_, variants_); }

std::vector<std::uint8_t> FusedCall::download(const Buffer& buffer) const {
  std::vector<std::uint8_t> bytes(buffer.bytes());
  site_.device->copy(bytes.data(), buffer.data(), bytes.size(), site_.stream);
  return bytes;
}

std::string FusedCall::fault_at(Port port, const Tensors& outputs) const {
  const Memory& memory = memory_.at(port);
  std::vector<std::uint8_t> bytes = download(memory.buffer);
  if (!outputs.contains(port)) return bytes == first_bytes(port) ? "" : "is an input, and has changed";

  // A convolution may take its sums before or after it rounds y.
  const std::vector<double>& right = outputs.at(port);
  const double unit = std::max(core::unit_roundoff(case_.op == 0 ? case_.dtype : memory.dtype), 0x1p-19);
  const double tolerance =
      port == kMask ? 0 : 4 * unit * std::max(std::ranges::max(right), -std::ranges::min(right));
  std::uint8_t* const data = &bytes[memory.start];
  std::string first;
  int wrong = 0;
  for (std::size_t i = 0; i < right.size(); ++i) {
    const std::int64_t place = memory.places[i];
    const double value =
        port == kMask ? data[place / 8] >> place % 8 & 1 : core::load(data, memory.dtype, place);
    if (!(std::abs(value - right[i]) <= tolerance) && wrong++ == 0)
      first = core::text("[", i, "] is ", value, ", not ", right[i]);
    if (port != kMask) std::fill_n(data + place * size_of(memory.dtype), size_of(memory.dtype), kUntouched);
  }
  if (wrong > 0) return core::text(first, " (", wrong, " of ", right.size(), " are wrong)");
  // A mask's spare bits may hold anything.
  if (port == kMask) std::fill(data, &bytes[bytes.size() - kMargin], kUntouched);
  return std::ranges::count(bytes, kUntouched) == std::ssize(bytes) ? "" : "was written beside its elements";
}

std::string FusedCall::faults() const {
  const Tensors outputs = outputs_of(case_, inputs_);
  std::string all;
  for (const auto& entry : memory_) {
    const std::string fault = fault_at(entry.first, outputs);
    if (!fault.empty()) all += core::text(core::name(entry.first), " ", fault, ". ");
  }
  const std::vector<std::uint8_t> workspace = download(workspace_);
  const bool within = std::count(workspace.end() - kMargin, workspace.end(), kUntouched) == kMargin;
  return within ? all : all + "The workspace was overrun.";
}

std::string FusedCall::run() {
  if (make() != CUDNN_STATUS_SUCCESS || execute() != CUDNN_STATUS_SUCCESS)
    return "Refused: " + site_.take_log();
  return faults();
}

}  // namespace twinfuse::test
