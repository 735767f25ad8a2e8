// Max and average pooling: cudnnPoolingForward and cudnnPoolingBackward.
#include <array>

#include "legacy/descriptors.hpp"
#include "ops/options.hpp"

namespace twinfuse::legacy {

core::Offer pooling(const CudnnPtr& cudnn, const Op& op) {
  const std::optional<core::CudnnPooling> pool = core::cudnn_pooling(op);
  if (!pool) return core::refuse(core::kCudnnPoolingRule);
  constexpr std::array kModes{CUDNN_POOLING_MAX, CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
                              CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING};
  const core::Geometry& g = pool->window;
  const auto window = create(cudnn->CreatePoolingDescriptor, cudnn->DestroyPoolingDescriptor);
  cudnn->SetPooling2dDescriptor(window.get(), kModes.at(static_cast<std::size_t>(pool->method)),
                                CUDNN_PROPAGATE_NAN, g.r, g.s, g.pad_top, g.pad_left, g.stride_h, g.stride_w);
  const TensorDescriptor x = activations(*cudnn, g, op.dtype), y = activations(*cudnn, g.output(), op.dtype);
  const auto run = [=, forward = pool->forward](const core::Args& args, void* /*workspace*/, Stream stream) {
    const gpu::Cudnn::Lease handle(*cudnn, stream);
    const float one = 1, zero = 0;
    if (forward)
      return cudnn->PoolingForward(handle, window.get(), &one, x.get(), args[Port::kX], &zero, y.get(),
                                   args[Port::kY]);
    // A mean's gradient reads neither x nor y, so their gradients stand in for them.
    cudnn->PoolingBackward(handle, window.get(), &one, y.get(), args[Port::kDy], y.get(), args[Port::kDy],
                           x.get(), args[Port::kDx], &zero, x.get(), args[Port::kDx]);
  };
  return {{core::ready_candidate(pool->forward ? "cudnnPoolingForward" : "cudnnPoolingBackward", 0, run,
                                 core::Tier::kUnfused)}};
}

}  // namespace twinfuse::legacy
