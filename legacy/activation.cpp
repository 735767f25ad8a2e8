// The classic activations.
#include <map>

#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {

gpu::Owned<cudnnActivationDescriptor_t> activation(const gpu::Cudnn& cudnn, Activation function) {
  static const std::map<Activation, cudnnActivationMode_t> modes{
      {Activation::kNone, CUDNN_ACTIVATION_IDENTITY},
      {Activation::kRelu, CUDNN_ACTIVATION_RELU},
      {Activation::kRelu6, CUDNN_ACTIVATION_CLIPPED_RELU},
      {Activation::kSilu, CUDNN_ACTIVATION_SWISH},
      {Activation::kSigmoid, CUDNN_ACTIVATION_SIGMOID}};
  if (!modes.contains(function)) return nullptr;
  auto result = create(cudnn.CreateActivationDescriptor, cudnn.DestroyActivationDescriptor);
  cudnn.SetActivationDescriptor(result.get(), modes.at(function), CUDNN_PROPAGATE_NAN,
                                core::kinks_of(function, 0).high);
  if (function == Activation::kSilu) cudnn.SetActivationDescriptorSwishBeta(result.get(), 1);
  return result;
}

}  // namespace twinfuse::legacy
