#include "graph/backend.hpp"

#include <map>

#include "graph/engines.hpp"
#include "graph/ops.hpp"
#include "ops/options.hpp"

namespace twinfuse::graph {
namespace {

using core::OpKind;
using Writer = std::string (*)(Pattern&, const Op&);

Writer writer_for(OpKind kind) {
  using enum OpKind;
  static const std::map<OpKind, Writer> writers{{kConvForward, conv_forward},
                                                {kWeightGrad, weight_grad},
                                                {kDataGrad, data_grad},
                                                {kFinalize, finalize},
                                                {kTail, pointwise},
                                                {kBias, pointwise},
                                                {kCopy, pointwise},
                                                {kNorm, norm},
                                                {kTailGrad, tail_grad},
                                                {kActivationGrad, activation_grad},
                                                {kBnApply, bn_apply},
                                                {kLayerNorm, layer_norm},
                                                {kLayerNormGrad, layer_norm_grad},
                                                {kMaxPool, pooling},
                                                {kAvgPool, pooling},
                                                {kAvgPoolGrad, pooling},
                                                {kResample, pooling},
                                                {kResampleGrad, pooling}};
  return writers.contains(kind) ? writers.at(kind) : nullptr;
}

class GraphBackend final : public core::Backend {
 public:
  explicit GraphBackend(gpu::CudnnPtr cudnn) : cudnn_(std::move(cudnn)) {}
  std::string_view name() const override { return "graph"; }
  std::string versions() const override {
    return cudnn_->version() + (cudnn_->nvrtc_problem().empty() ? "" : " without NVRTC");
  }

  core::Offer offer(const Op& op, bool deterministic) const override {
    if (cudnn_->may_hang(op)) return core::refuse(gpu::kMayHang);
    const Writer write = writer_for(op.kind);
    if (write == nullptr || !core::is_known_to_cudnn(op)) return {};
    if (deterministic && op.convolves_and_sums()) return core::refuse(gpu::kSumsVary);
    if (op.has_slices()) return core::refuse("the engines take only dense tensors");
    return gpu::or_refusal(op, [&] {
      const auto pattern = std::make_shared<Pattern>(cudnn_, op);
      const std::string refusal = write(*pattern, op);
      return refusal.empty() ? offer_engines(pattern, deterministic) : core::refuse(refusal);
    });
  }

 private:
  gpu::CudnnPtr cudnn_;
};

}  // namespace

std::shared_ptr<core::Backend> make_backend(gpu::CudnnPtr cudnn) {
  return std::make_shared<GraphBackend>(std::move(cudnn));
}

}  // namespace twinfuse::graph
