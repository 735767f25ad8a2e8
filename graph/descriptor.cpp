#include "graph/descriptor.hpp"

namespace twinfuse::graph {
namespace {

std::vector<cudnnBackendDescriptor_t> handles(const std::vector<Descriptor>& descriptors) {
  std::vector<cudnnBackendDescriptor_t> result;
  result.reserve(descriptors.size());
  for (const Descriptor& descriptor : descriptors) result.push_back(descriptor.get());
  return result;
}

}  // namespace

Descriptor::Descriptor(const gpu::Cudnn& cudnn, cudnnBackendDescriptorType_t type) : cudnn_(&cudnn) {
  cudnnBackendDescriptor_t handle = nullptr;
  cudnn.BackendCreateDescriptor(type, &handle);
  handle_ = gpu::own(handle, cudnn.BackendDestroyDescriptor);
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const Descriptor& value) {
  return set(name, std::vector{value});
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& values) {
  cudnn_->BackendSetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(values),
                              handles(values).data());
  parts_.insert(parts_.end(), values.begin(), values.end());
  return *this;
}

Descriptor& Descriptor::finalize() {
  cudnn_->BackendFinalize(get());
  return *this;
}

// cuDNN fills descriptors that the caller has created.
std::vector<Descriptor> Descriptor::descriptors(cudnnBackendAttributeName_t name,
                                                cudnnBackendDescriptorType_t type, std::int64_t most) const {
  std::vector<Descriptor> result;
  result.reserve(most);
  for (std::int64_t i = 0; i < most; ++i) result.emplace_back(*cudnn_, type);
  std::int64_t count = 0;
  cudnn_->BackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                              handles(result).data());
  result.erase(result.begin() + std::min(count, most), result.end());
  return result;
}

}  // namespace twinfuse::graph
