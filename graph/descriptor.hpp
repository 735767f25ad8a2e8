// A cudnnBackendDescriptor_t whose attributes are set and read by their C++ type.
#pragma once

#include <vector>

#include "gpu/cudnn.hpp"

namespace twinfuse::graph {

template <class T>
constexpr cudnnBackendAttributeType_t attribute_type() {
  if constexpr (std::is_same_v<T, bool>)
    return CUDNN_TYPE_BOOLEAN;
  else if constexpr (std::is_same_v<T, std::int64_t>)
    return CUDNN_TYPE_INT64;
  else if constexpr (std::is_same_v<T, float>)
    return CUDNN_TYPE_FLOAT;
  else if constexpr (std::is_same_v<T, void*>)
    return CUDNN_TYPE_VOID_PTR;
  else if constexpr (std::is_same_v<T, cudnnHandle_t>)
    return CUDNN_TYPE_HANDLE;
  else if constexpr (std::is_same_v<T, cudnnDataType_t>)
    return CUDNN_TYPE_DATA_TYPE;
  else if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>)
    return CUDNN_TYPE_CONVOLUTION_MODE;
  else if constexpr (std::is_same_v<T, cudnnPointwiseMode_t>)
    return CUDNN_TYPE_POINTWISE_MODE;
  else if constexpr (std::is_same_v<T, cudnnResampleMode_t>)
    return CUDNN_TYPE_RESAMPLE_MODE;
  else if constexpr (std::is_same_v<T, cudnnPaddingMode_t>)
    return CUDNN_TYPE_PADDING_MODE;
  else if constexpr (std::is_same_v<T, cudnnNanPropagation_t>)
    return CUDNN_TYPE_NAN_PROPOGATION;
  else if constexpr (std::is_same_v<T, cudnnFraction_t>)
    return CUDNN_TYPE_FRACTION;
  else if constexpr (std::is_same_v<T, cudnnGenStatsMode_t>)
    return CUDNN_TYPE_GENSTATS_MODE;
  else if constexpr (std::is_same_v<T, cudnnBnFinalizeStatsMode_t>)
    return CUDNN_TYPE_BN_FINALIZE_STATS_MODE;
  else if constexpr (std::is_same_v<T, cudnnBackendNormMode_t>)
    return CUDNN_TYPE_NORM_MODE;
  else if constexpr (std::is_same_v<T, cudnnBackendNormFwdPhase_t>)
    return CUDNN_TYPE_NORM_FWD_PHASE;
  else if constexpr (std::is_same_v<T, cudnnBackendHeurMode_t>)
    return CUDNN_TYPE_HEUR_MODE;
  else if constexpr (std::is_same_v<T, cudnnBackendBehaviorNote_t>)
    return CUDNN_TYPE_BEHAVIOR_NOTE;
  else if constexpr (std::is_same_v<T, cudnnBackendKnobType_t>)
    return CUDNN_TYPE_KNOB_TYPE;
  else {
    static_assert(std::is_same_v<T, cudnnBackendNumericalNote_t>, "cuDNN has no attribute of this type");
    return CUDNN_TYPE_NUMERICAL_NOTE;
  }
}

// Copies share the descriptor. It keeps alive the descriptors that were set on it.
class Descriptor {
 public:
  Descriptor(const gpu::Cudnn& cudnn, cudnnBackendDescriptorType_t type);

  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, const T& value) {
    cudnn_->BackendSetAttribute(get(), name, attribute_type<T>(), 1, &value);
    return *this;
  }
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, const std::vector<T>& values) {
    cudnn_->BackendSetAttribute(get(), name, attribute_type<T>(), std::ssize(values), values.data());
    return *this;
  }
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& value);
  Descriptor& set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& values);
  Descriptor& finalize();

  template <class T>
  std::vector<T> values(cudnnBackendAttributeName_t name, std::int64_t most) const {
    std::vector<T> result(most);
    std::int64_t count = 0;
    cudnn_->BackendGetAttribute(get(), name, attribute_type<T>(), most, &count, result.data());
    result.resize(std::min(count, most));
    return result;
  }
  template <class T>
  T value(cudnnBackendAttributeName_t name) const {
    return values<T>(name, 1).at(0);
  }
  std::vector<Descriptor> descriptors(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                      std::int64_t most) const;

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

 private:
  const gpu::Cudnn* cudnn_;
  std::vector<Descriptor> parts_;
  gpu::Owned<cudnnBackendDescriptor_t> handle_;
};

}  // namespace twinfuse::graph
