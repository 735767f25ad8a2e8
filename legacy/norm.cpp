// Batch norm [+ residual] [+ ReLU] as classic calls, for the types that ops 2 and 5 cannot serve.
#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {

core::Offer norm(const CudnnPtr& cudnn, const Op& op) {
  if (op.has_mask()) return core::refuse("the classic calls write no mask");
  const TensorDescriptor all = activations(*cudnn, op.shape, op.dtype);
  const TensorDescriptor channels = per_channel(*cudnn, op.shape.c, DType::kF32);
  const auto function = relu(*cudnn);

  const auto run = [=](const core::Args& args, void* /*workspace*/, Stream stream) {
    const gpu::Cudnn::Lease handle(*cudnn, stream);
    const float one = 1, zero = 0;
    void* y = args[Port::kY];
    cudnn->BatchNormalizationForwardTraining(
        handle, CUDNN_BATCHNORM_SPATIAL, &one, &zero, all.get(), args[Port::kX], all.get(), y, channels.get(),
        args[Port::kGamma], args[Port::kBeta], op.momentum, args[Port::kRunningMean], args[Port::kRunningVar],
        op.eps, args[Port::kMean], args[Port::kInvStd]);
    if (op.epilogue.residual != core::Residual::kNone) {
      cudnn->AddTensor(handle, &one, all.get(), args[Port::kZ], &one, all.get(), y);
    }
    if (op.has_relu())
      cudnn->ActivationForward(handle, function.get(), &one, all.get(), y, &zero, all.get(), y);
  };
  return {{core::ready_candidate("cudnnBatchNormalizationForwardTraining", 0, run, core::Tier::kUnfused)}};
}

}  // namespace twinfuse::legacy
