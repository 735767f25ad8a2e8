#include "legacy/fused_op.hpp"

#include "base/text.hpp"

namespace twinfuse::legacy {

class FusedOp::Plan final : public core::Plan {
 public:
  explicit Plan(FusedOp fused) : fused_(std::move(fused)) {
    const gpu::Cudnn& cudnn = *fused_.cudnn_;
    cudnnFusedOpsPlan_t plan = nullptr;
    cudnn.CreateFusedOpsPlan(&plan, fused_.kind_);
    plan_ = gpu::own(plan, cudnn.DestroyFusedOpsPlan);
    cudnn.MakeFusedOpsPlan(gpu::Cudnn::Lease(cudnn), plan, fused_.const_pack_.get(), &cudnn_bytes_);
  }

  std::size_t workspace_bytes() const override {
    return core::aligned(cudnn_bytes_) +
           (fused_.lowers_beta_ ? gpu::channel_vector_bytes(fused_.op_.shape.c) : 0);
  }

  void run(const core::Args& given, void* workspace, Stream stream) const override {
    const gpu::Cudnn& cudnn = *fused_.cudnn_;
    core::Args args = given;
    if (fused_.lowers_beta_) {
      gpu::lower_beta(cudnn, fused_.op_, args, core::advance(workspace, core::aligned(cudnn_bytes_)), stream);
    }
    cudnnFusedOpsVariantParamPack_t pack = nullptr;
    cudnn.CreateFusedOpsVariantParamPack(&pack, fused_.kind_);
    const auto owned = gpu::own(pack, cudnn.DestroyFusedOpsVariantParamPack);
    const auto set = [&](auto label, void* value) {
      cudnn.SetFusedOpsVariantParamPackAttribute(pack, label, value);
    };
    for (const auto& [label, port] : fused_.pointers_) set(label, args[port]);
    auto scalars = fused_.scalars_;
    for (auto& [label, value] : scalars)
      set(label, std::visit([](auto& held) -> void* { return &held; }, value));
    std::size_t bytes = cudnn_bytes_;
    set(CUDNN_PTR_WORKSPACE, workspace);
    set(CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, &bytes);

    const std::lock_guard lock(mutex_);  // A plan belongs to one thread at a time.
    cudnn.FusedOpsExecute(gpu::Cudnn::Lease(cudnn, stream), plan_.get(), pack);
  }

 private:
  FusedOp fused_;
  gpu::Owned<cudnnFusedOpsPlan_t> plan_;
  std::size_t cudnn_bytes_ = 0;
  mutable std::mutex mutex_;
};

FusedOp::FusedOp(CudnnPtr cudnn, cudnnFusedOps_t kind, const Op& op)
    : cudnn_(std::move(cudnn)), kind_(kind), op_(op) {
  cudnnFusedOpsConstParamPack_t pack = nullptr;
  cudnn_->CreateFusedOpsConstParamPack(&pack, kind);
  const_pack_ = gpu::own(pack, cudnn_->DestroyFusedOpsConstParamPack);
  const cudnnBatchNormMode_t mode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT;
  cudnn_->SetFusedOpsConstParamPackAttribute(pack, CUDNN_PARAM_BN_MODE, &mode);
}

void FusedOp::describe(cudnnFusedOpsConstParamLabel_t label, const std::shared_ptr<void>& descriptor) {
  cudnn_->SetFusedOpsConstParamPackAttribute(const_pack_.get(), label, descriptor.get());
}

void FusedOp::bind(cudnnFusedOpsConstParamLabel_t placeholder, cudnnFusedOpsVariantParamLabel_t pointer,
                   Port port) {
  const cudnnFusedOpsPointerPlaceHolder_t alignment = CUDNN_PTR_16B_ALIGNED;
  cudnn_->SetFusedOpsConstParamPackAttribute(const_pack_.get(), placeholder, &alignment);
  pointers_.emplace_back(pointer, port);
}

void FusedOp::scalar(cudnnFusedOpsVariantParamLabel_t label, std::variant<std::int64_t, double> value) {
  scalars_.emplace_back(label, value);
}

void FusedOp::prologue() {
  describe(CUDNN_PARAM_BN_EQSCALEBIAS_DESC, per_channel(*cudnn_, op_.shape.c, op_.scale_dtype()));
  describe(CUDNN_PARAM_ACTIVATION_DESC, relu(*cudnn_));
  bind(CUDNN_PARAM_BN_EQSCALE_PLACEHOLDER, CUDNN_PTR_BN_EQSCALE, Port::kScale);
  bind(CUDNN_PARAM_BN_EQBIAS_PLACEHOLDER, CUDNN_PTR_BN_EQBIAS, Port::kBias);
}

core::Candidate FusedOp::candidate(std::string_view op_name) const {
  return {core::text("cudnnFusedOpsExecute(", op_name, ")"), [fused = *this] {
            return gpu::or_refusal(fused.op_, [&] { return core::Built{std::make_shared<Plan>(fused)}; });
          }};
}

}  // namespace twinfuse::legacy
