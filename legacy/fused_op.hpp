// One cudnnFusedOps op: its const pack is filled once, and a variant pack for each run.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {

class FusedOp {
 public:
  FusedOp(CudnnPtr cudnn, cudnnFusedOps_t kind, const Op& op);

  // The pack copies the descriptor.
  void describe(cudnnFusedOpsConstParamLabel_t label, const std::shared_ptr<void>& descriptor);
  // Promises a 16-byte aligned pointer now, and passes the port's at each run.
  void bind(cudnnFusedOpsConstParamLabel_t placeholder, cudnnFusedOpsVariantParamLabel_t pointer, Port port);
  void scalar(cudnnFusedOpsVariantParamLabel_t label, std::variant<std::int64_t, double> value);
  // The scale, bias and ReLU on x that ops 0 and 1 share.
  void prologue();
  // Passes gpu::lower_beta's copy in place of beta.
  void lower_beta() { lowers_beta_ = true; }

  // Building it calls cudnnMakeFusedOpsPlan, which is where cuDNN refuses.
  core::Candidate candidate(std::string_view op_name) const;

 private:
  class Plan;

  CudnnPtr cudnn_;
  cudnnFusedOps_t kind_;
  Op op_;
  gpu::Owned<cudnnFusedOpsConstParamPack_t> const_pack_;
  std::vector<std::pair<cudnnFusedOpsVariantParamLabel_t, Port>> pointers_;
  std::vector<std::pair<cudnnFusedOpsVariantParamLabel_t, std::variant<std::int64_t, double>>> scalars_;
  bool lowers_beta_ = false;
};

}  // namespace twinfuse::legacy
