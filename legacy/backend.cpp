#include "legacy/backend.hpp"

#include <map>

#include "legacy/ops.hpp"
#include "ops/options.hpp"

namespace twinfuse::legacy {
namespace {

using core::OpKind;

// Admission drops a plan that is wrong, but cannot outlive one that makes a misaligned access.
bool may_fault(const Op& op) {
  const bool odd = op.kind == OpKind::kWeightGrad && op.shape.c % 2 == 1;
  return odd || op.shape.rows() * op.shape.c * size_of(op.dtype) % 16 != 0;
}

class LegacyBackend final : public core::Backend {
 public:
  explicit LegacyBackend(CudnnPtr cudnn) : cudnn_(std::move(cudnn)) {}
  std::string_view name() const override { return "legacy"; }
  std::string versions() const override { return cudnn_->version(); }

  core::Offer offer(const Op& op, bool deterministic) const override {
    if (cudnn_->may_hang(op)) return core::refuse(gpu::kMayHang);
    if (!core::is_known_to_cudnn(op)) return {};
    if (deterministic && op.convolves_and_sums()) return core::refuse(gpu::kSumsVary);
    if (op.is_convolution() && op.shape.pads_unequally()) {
      return core::refuse(
          "legacy descriptors pad both sides of an axis equally, and this padding is unequal: the graph "
          "backend takes it");
    }
    if (op.is_convolution() && op.prologue.affine && may_fault(op)) {
      return core::refuse(
          "the fused ops' prologue can fault on an odd channel count, or an input that is no multiple of 16 "
          "bytes: pad the channels to a multiple of 8");
    }
    const bool fused = op.is_convolution() || op.kind == OpKind::kTail;
    if (fused && (op.has_general_stages() || op.has_slices()))
      return core::refuse("the fused ops take dense tensors, no factor, and no activation but a ReLU");
    return gpu::or_refusal(op, [&] { return known_offer(op, deterministic); });
  }

  // To rank the algorithms of a depthwise weight gradient, cuDNN compiles one, under a global lock.
  bool compiles_to_offer(const Op& op) const override {
    return op.kind == OpKind::kWeightGrad && op.shape.is_depthwise();
  }

 private:
  core::Offer known_offer(const Op& op, bool deterministic) const {
    using enum OpKind;
    static const std::map<OpKind, core::Offer (*)(const CudnnPtr&, const Op&)> offers{
        {kFinalize, finalize},   {kTail, tail},        {kNorm, norm},
        {kTailGrad, tail_grad},  {kCopy, copy},        {kActivationGrad, activation_grad},
        {kShuffle, shuffle},     {kMaxPool, pooling},  {kAvgPool, pooling},
        {kAvgPoolGrad, pooling}, {kResample, pooling}, {kResampleGrad, pooling}};
    if (op.kind == kConvForward)
      return op.epilogue.changes_values() ? conv_bias(cudnn_, op) : conv_forward(cudnn_, op, deterministic);
    if (op.kind == kWeightGrad) return weight_grad(cudnn_, op, deterministic);
    if (op.kind == kDataGrad) return data_grad(cudnn_, op, deterministic);
    return offers.contains(op.kind) ? offers.at(op.kind)(cudnn_, op) : core::Offer{};
  }

  CudnnPtr cudnn_;
};

}  // namespace

std::shared_ptr<core::Backend> make_backend(CudnnPtr cudnn) {
  return std::make_shared<LegacyBackend>(std::move(cudnn));
}

}  // namespace twinfuse::legacy
