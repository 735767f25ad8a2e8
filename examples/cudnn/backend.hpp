// The graph API's descriptors, and the steps from operations to a run: graph, heuristics, plan, variant pack.
#pragma once

#include "support.hpp"

namespace example {

// Copies share the descriptor. It keeps alive the descriptors that were set on it.
class Descriptor {
 public:
  // Errors start with `name`.
  Descriptor(cudnnBackendDescriptorType_t type, std::string name) : name_(std::move(name)) {
    cudnnBackendDescriptor_t raw = nullptr;
    CHECKED(cudnnBackendCreateDescriptor, type, &raw);
    raw_.reset(raw, cudnnBackendDestroyDescriptor);
  }

  // `value` is one element or a container of them. Its C++ type must be the one that `type` names.
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t attribute, cudnnBackendAttributeType_t type, const T& value) {
    const std::string call = name_ + ", setting attribute " + std::to_string(attribute);
    if constexpr (requires { value.data(); }) {
      check(cudnnBackendSetAttribute(get(), attribute, type, std::ssize(value), value.data()), call);
    } else {
      check(cudnnBackendSetAttribute(get(), attribute, type, 1, &value), call);
    }
    return *this;
  }
  Descriptor& set(cudnnBackendAttributeName_t attribute, const std::vector<Descriptor>& parts) {
    parts_.insert(parts_.end(), parts.begin(), parts.end());
    return set(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, raw(parts));
  }
  Descriptor& set(cudnnBackendAttributeName_t attribute, const Descriptor& part) {
    return set(attribute, std::vector<Descriptor>(1, part));
  }

  Descriptor& finalize() {
    check(cudnnBackendFinalize(get()), name_ + ", cudnnBackendFinalize");
    return *this;
  }

  cudnnBackendDescriptor_t get() const { return raw_.get(); }

  static std::vector<cudnnBackendDescriptor_t> raw(const std::vector<Descriptor>& descriptors) {
    std::vector<cudnnBackendDescriptor_t> result;
    result.reserve(descriptors.size());
    for (const Descriptor& descriptor : descriptors) result.push_back(descriptor.get());
    return result;
  }

 private:
  std::string name_;
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

// Stride 1 and padding 1. The filter's size comes from its tensor.
inline Descriptor padded_convolution() {
  const std::array<std::int64_t, 2> ones{1, 1};
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, "convolution")
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, std::int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, ones)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, ones)
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, ones)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, ones)
      .finalize();
}

inline Descriptor convolution_forward(const Descriptor& x, const Descriptor& w, const Descriptor& y) {
  return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, "forward convolution")
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, padded_convolution())
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, w)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F);
}

// One input or two. Only the second may be broadcast.
inline Descriptor pointwise(cudnnPointwiseMode_t mode, const std::vector<Descriptor>& inputs,
                            const Descriptor& y) {
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, "pointwise operation");
  operation
      .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
           Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, "pointwise")
               .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
               .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
               .finalize())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, inputs.front())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
  if (inputs.size() == 2) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, inputs.back());
  return operation;
}

// Operations are joined by the tensors that they share.
class Graph {
 public:
  Descriptor tensor(const Array& array) {
    // cuDNN takes any pointer for a device pointer, so a host pointer would fault inside the kernel.
    cudaPointerAttributes where{};
    CHECKED(cudaPointerGetAttributes, &where, array.data);
    if (where.type == cudaMemoryTypeUnregistered) throw std::runtime_error("a tensor is in host memory");
    return bind(describe(array.dims, array.strides, array.type, array.alignment), array.data);
  }

  // A result that never reaches memory, so it has no pointer.
  Descriptor virtual_tensor(const Dims& dims) {
    return describe(dims, nhwc_strides(dims), CUDNN_DATA_FLOAT, 16)
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true)
        .finalize();
  }

  // The one kind of tensor that lives on the host. `value` is 16-byte aligned, and is read by run().
  Descriptor scalar(float* value) {
    return bind(describe({1, 1, 1, 1}, {1, 1, 1, 1}, CUDNN_DATA_FLOAT, 16)
                    .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, true),
                value);
  }

  void add(Descriptor operation) { operations_.push_back(operation.finalize()); }

  // Runs the first plan that builds, and waits for it. A real program builds once and keeps the plan.
  void run(cudnnHandle_t handle) {
    const Descriptor plan = first_plan(handle);
    std::int64_t bytes = 0, count = 0;
    CHECKED(cudnnBackendGetAttribute, plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64,
            1, &count, &bytes);
    const std::shared_ptr<void> workspace = device_memory(bytes);
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, "variant pack");
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, uids_)
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers_)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace.get())
        .finalize();
    CHECKED(cudnnBackendExecute, handle, plan.get(), pack.get());
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

 private:
  Descriptor describe(const Dims& dims, const Dims& strides, cudnnDataType_t type, std::int64_t alignment) {
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR, "tensor")
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, dims)
        .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, ++last_uid_)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, alignment);
  }

  // For the tensor that was described last.
  Descriptor bind(Descriptor tensor, void* data) {
    uids_.push_back(last_uid_);
    pointers_.push_back(data);
    return tensor.finalize();
  }

  // cuDNN fills descriptors that the caller has created.
  static std::vector<Descriptor> configurations(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
    constexpr std::int64_t kMost = 32;
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, "heuristics");
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .finalize();
    std::vector<Descriptor> results;
    results.reserve(kMost);
    for (int i = 0; i < kMost; ++i) results.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, "configuration");
    std::int64_t count = 0;
    CHECKED(cudnnBackendGetAttribute, heuristics.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
            CUDNN_TYPE_BACKEND_DESCRIPTOR, kMost, &count, Descriptor::raw(results).data());
    results.erase(results.begin() + std::min(count, kMost), results.end());
    return results;
  }

  // A heuristic result is only a suggestion. Whether it is supported shows when its plan is finalized.
  Descriptor first_plan(cudnnHandle_t handle) {
    graph_.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
        .finalize();
    std::string failures;
    const auto note = [&](const std::exception& error) {
      if (failures.find(error.what()) == std::string::npos) failures += std::string("\n  ") + error.what();
    };
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      std::vector<Descriptor> suggested;
      try {
        suggested = configurations(graph_, mode);
      } catch (const std::runtime_error& error) {
        note(error);
      }
      for (const Descriptor& configuration : suggested) {
        try {
          return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, "plan")
              .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
              .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
              .finalize();
        } catch (const std::runtime_error& error) {
          note(error);
        }
      }
    }
    throw std::runtime_error(failures.empty() ? "the heuristics gave no engine"
                                              : "no plan builds:" + failures);
  }

  std::vector<Descriptor> operations_;
  Descriptor graph_{CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, "operation graph"};
  std::vector<std::int64_t> uids_;
  std::vector<void*> pointers_;
  std::int64_t last_uid_ = 0;
};

}  // namespace example
