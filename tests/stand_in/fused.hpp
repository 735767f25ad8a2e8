// The types behind cudnnFusedOps' packs and plans. They hold copies of whatever was set.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "stand_in/descriptors.hpp"

struct cudnnFusedOpsConstParamStruct {
  cudnnFusedOps_t ops;
  std::map<cudnnFusedOpsConstParamLabel_t, cudnnTensorStruct> tensors = {};  // Filters too.
  std::optional<cudnnConvolutionStruct> convolution = {};
  std::optional<cudnnActivationStruct> activation = {};
  cudnnBatchNormMode_t bn_mode = CUDNN_BATCHNORM_PER_ACTIVATION;
  // Those that are not CUDNN_PTR_NULL.
  std::map<twinfuse::core::Port, cudnnFusedOpsPointerPlaceHolder_t> placeholders = {};

  bool declares(twinfuse::core::Port port) const { return placeholders.contains(port); }
};

struct cudnnFusedOpsVariantParamStruct {
  cudnnFusedOps_t ops;
  twinfuse::core::Args pointers = {};
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::optional<std::int64_t> count = {};
  std::optional<double> momentum = {};
  std::optional<double> eps = {};
};

struct cudnnFusedOpsPlanStruct {
  cudnnFusedOps_t ops;
  std::optional<cudnnFusedOpsConstParamStruct> made_from = {};
  twinfuse::core::Op op = {};
};

namespace twinfuse::stand_in {

using ConstPack = cudnnFusedOpsConstParamStruct;
using VariantPack = cudnnFusedOpsVariantParamStruct;

// One tensor of a fused op, by its label in each pack and by the oracle's port.
struct Operand {
  cudnnFusedOpsConstParamLabel_t placeholder;
  cudnnFusedOpsVariantParamLabel_t pointer;
  core::Port port;
};

#define TWINFUSE_OPERAND(label, port) \
  Operand { CUDNN_PARAM_##label##_PLACEHOLDER, CUDNN_PTR_##label, core::Port::port }
inline constexpr std::array kOperands{
    TWINFUSE_OPERAND(XDATA, kX),
    TWINFUSE_OPERAND(ZDATA, kZ),
    TWINFUSE_OPERAND(YDATA, kY),
    TWINFUSE_OPERAND(DYDATA, kDy),
    TWINFUSE_OPERAND(DXDATA, kDx),
    TWINFUSE_OPERAND(DZDATA, kDz),
    TWINFUSE_OPERAND(WDATA, kW),
    TWINFUSE_OPERAND(DWDATA, kDw),
    TWINFUSE_OPERAND(BN_EQSCALE, kScale),
    TWINFUSE_OPERAND(BN_EQBIAS, kBias),
    TWINFUSE_OPERAND(BN_Z_EQSCALE, kZScale),
    TWINFUSE_OPERAND(BN_Z_EQBIAS, kZBias),
    TWINFUSE_OPERAND(YSUM, kMoment1),
    TWINFUSE_OPERAND(YSQSUM, kMoment2),
    TWINFUSE_OPERAND(BN_SCALE, kGamma),
    TWINFUSE_OPERAND(BN_BIAS, kBeta),
    TWINFUSE_OPERAND(BN_RUNNING_MEAN, kRunningMean),
    TWINFUSE_OPERAND(BN_RUNNING_VAR, kRunningVar),
    TWINFUSE_OPERAND(BN_SAVED_MEAN, kMean),
    TWINFUSE_OPERAND(BN_SAVED_INVSTD, kInvStd),
    TWINFUSE_OPERAND(BN_DSCALE, kDGamma),
    TWINFUSE_OPERAND(BN_DBIAS, kDBeta),
    TWINFUSE_OPERAND(ACTIVATION_BITMASK, kMask),
};
#undef TWINFUSE_OPERAND

// "op0 stats=1 prologue=0", "op1 prologue=1" or "op5".
std::string title(const ConstPack& pack);
// The op that the pack asks for, without the variant pack's scalars. Throws Failure where cuDNN refuses.
core::Op translate(const ConstPack& pack);

}  // namespace twinfuse::stand_in
