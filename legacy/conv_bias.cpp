// Convolution + residual + bias [+ ReLU]: cudnnConvolutionBiasActivationForward.
#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {

core::Offer conv_bias(const CudnnPtr& cudnn, const Op& op) {
  if (op.epilogue.affine == core::Affine::kScaleBias) {
    return core::refuse(
        "the legacy API cannot scale each channel after a convolution (fused op 4 is reserved); fold() moves "
        "the scale into the weights");
  }
  if (op.epilogue.affine == core::Affine::kNone) return core::refuse("the fused call needs a bias");
  const Convolution d(*cudnn, op);
  // The bias is 1 x K x 1 x 1, in the activations' type.
  const TensorDescriptor channels = per_channel(*cudnn, op.shape.k, op.dtype);
  const auto identity = activation(*cudnn, Activation::kNone), rectifier = relu(*cudnn);
  // The only algorithm that is documented to take the identity.
  constexpr cudnnConvolutionFwdAlgo_t kAlgorithm = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  std::size_t bytes = 0;
  cudnn->GetConvolutionForwardWorkspaceSize(gpu::Cudnn::Lease(*cudnn), d.x.get(), d.w.get(), d.conv.get(),
                                            d.y.get(), kAlgorithm, &bytes);

  const auto run = [=](bool fuse_relu, const core::Args& args, void* workspace, Stream stream) {
    const gpu::Cudnn::Lease handle(*cudnn, stream);
    void* bias = args[Port::kBeta];
    if (op.dtype != DType::kF32) {
      bias = core::advance(workspace, core::aligned(bytes));
      cudnn->device().convert(
          {.extents = {1, 1, 1, op.shape.k}, .from = {args[Port::kBeta]}, .to = {bias, op.dtype}}, stream);
    }
    // z is required even when alpha2 is zero. It is not read then, so y stands in.
    const bool residual = op.epilogue.residual != core::Residual::kNone;
    const auto alpha1 = static_cast<float>(op.epilogue.alpha),
               alpha2 = static_cast<float>(residual ? op.epilogue.residual_alpha : 0);
    cudnn->ConvolutionBiasActivationForward(
        handle, &alpha1, d.x.get(), args[Port::kX], d.w.get(), args[Port::kW], d.conv.get(), kAlgorithm,
        workspace, bytes, &alpha2, d.y.get(), args[residual ? Port::kZ : Port::kY], channels.get(), bias,
        (fuse_relu ? rectifier : identity).get(), d.y.get(), args[Port::kY]);
    if (!op.has_relu() || fuse_relu) return;
    const float one = 1, zero = 0;
    cudnn->ActivationForward(handle, rectifier.get(), &one, d.y.get(), args[Port::kY], &zero, d.y.get(),
                             args[Port::kY]);
  };
  const std::size_t workspace_bytes = core::aligned(bytes) + gpu::channel_vector_bytes(op.shape.k);
  core::Offer offer{{core::ready_candidate("cudnnConvolutionBiasActivationForward", workspace_bytes,
                                           std::bind_front(run, op.has_relu()))}};
  if (op.has_relu()) {  // For when the fused ReLU fails admission by turning a NaN into zero.
    offer.candidates.push_back(
        core::ready_candidate("cudnnConvolutionBiasActivationForward + cudnnActivationForward",
                              workspace_bytes, std::bind_front(run, false), core::Tier::kUnfused));
  }
  return offer;
}

}  // namespace twinfuse::legacy
