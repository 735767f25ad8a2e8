// The tensors and operations of one operation graph, and where each tensor's memory comes from.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "graph/descriptor.hpp"

namespace twinfuse::graph {

using core::Op;
using core::Port;

// cuDNN's order is N, C, H, W whatever the layout; the strides make it NHWC.
using Dims = std::array<std::int64_t, 4>;

struct Tensor {
  Descriptor descriptor;
  Dims dims;
};

// One entry of the variant pack.
struct Source {
  enum class Kind { kPort, kScratch, kValue };
  std::int64_t uid = 0;
  Kind kind = Kind::kPort;
  Port port = Port::kX;
  std::size_t scratch_offset = 0;
  alignas(16) std::int64_t value = 0;  // The bytes of a by-value scalar, which cuDNN reads from the host.
};

class Pattern {
 public:
  Pattern(gpu::CudnnPtr cudnn, const Op& op) : cudnn_(std::move(cudnn)), op_(op) {}

  // Each call makes a tensor with an id of its own, so a port that is updated is asked for twice.
  Tensor port(Port port);
  Tensor port(Port port, const Dims& dims);
  // A result that stays inside the kernel.
  Tensor intermediate(const Dims& dims);
  // A result that an engine insists on writing, and nothing reads.
  Tensor scratch(const Dims& dims, DType dtype);
  Tensor constant(float value);
  Tensor constant(std::int64_t value);

  Descriptor operation(cudnnBackendDescriptorType_t type) const { return {*cudnn_, type}; }
  // `name` is how reports spell the operation.
  void add(std::string_view name, Descriptor& operation);

  // Without `into` the result is an intermediate.
  Tensor pointwise(cudnnPointwiseMode_t mode, const Tensor& x, const std::optional<Tensor>& b,
                   const std::optional<Tensor>& into = {});
  // `chosen` has the result's dims, so only `otherwise` can be a constant.
  Tensor select(const Tensor& condition, const Tensor& chosen, const Tensor& otherwise,
                const std::optional<Tensor>& into = {});
  Tensor scale_and_bias(const Tensor& x, Port scale, Port bias, const std::optional<Tensor>& into = {});
  // x, or relu(x * scale + bias) if the op has a prologue.
  Tensor convolution_input();
  Descriptor convolution() const;

  // Passes gpu::lower_beta's copy in place of beta.
  void lower_beta();

  const gpu::Cudnn& cudnn() const { return *cudnn_; }
  const Op& op() const { return op_; }
  const std::string& name() const { return name_; }
  const std::vector<Descriptor>& operations() const { return operations_; }
  std::size_t scratch_bytes() const { return scratch_bytes_; }
  // May queue work on the stream. `scratch` has scratch_bytes().
  Descriptor variant_pack(core::Args args, void* scratch, void* workspace, Stream stream) const;

 private:
  Tensor tensor(const Dims& dims, cudnnDataType_t type, std::optional<Source> source);
  Descriptor pointwise_operation(cudnnPointwiseMode_t mode) const;
  std::size_t reserve_scratch(std::size_t bytes);

  gpu::CudnnPtr cudnn_;
  Op op_;
  std::string name_;
  std::vector<Descriptor> operations_;
  std::vector<Source> sources_;
  std::int64_t last_uid_ = 0;
  std::size_t scratch_bytes_ = 0;
  std::optional<std::size_t> lowered_beta_offset_;
};

}  // namespace twinfuse::graph
