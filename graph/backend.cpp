#include "graph/backend.hpp"

#include "gpu/nvrtc.hpp"
#include "graph/engines.hpp"
#include "graph/ops.hpp"
#include "ops/options.hpp"

namespace twinfuse::graph {
namespace {

using core::OpKind;
using Writer = std::string (*)(Pattern&, const Op&);

Writer writer_for(OpKind kind) {
  switch (kind) {
    case OpKind::kConvForward:
      return conv_forward;
    case OpKind::kWeightGrad:
      return weight_grad;
    case OpKind::kDataGrad:
      return data_grad;
    case OpKind::kFinalize:
      return finalize;
    case OpKind::kTail:
      return tail;
    case OpKind::kNorm:
      return norm;
    case OpKind::kTailGrad:
      return tail_grad;
    case OpKind::kReluGrad:
      return relu_grad;
    case OpKind::kBnApply:
      return bn_apply;
    case OpKind::kBias:
      return bias;
    case OpKind::kLayerNorm:
      return layer_norm;
    case OpKind::kLayerNormGrad:
      return layer_norm_grad;
    default:
      return nullptr;
  }
}

class GraphBackend final : public core::Backend {
 public:
  explicit GraphBackend(gpu::CudnnPtr cudnn) : cudnn_(std::move(cudnn)) {}
  std::string_view name() const override { return "graph"; }
  std::string versions() const override {
    return cudnn_->version() + (gpu::nvrtc_problem().empty() ? "" : " without NVRTC");
  }

  core::Offer offer(const Op& op, bool deterministic) const override {
    const Writer write = writer_for(op.kind);
    if (write == nullptr || !core::is_known_to_cudnn(op)) return {};
    if (deterministic && op.convolves_and_sums()) return core::refuse(gpu::kSumsVary);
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
