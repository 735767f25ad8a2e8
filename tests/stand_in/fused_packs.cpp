#include <algorithm>

#include "stand_in/fused.hpp"

namespace twinfuse::stand_in {
namespace {

template <class T>
std::optional<T> copy_of(const void* value) {
  if (value == nullptr) return std::nullopt;
  return *static_cast<const T*>(value);
}

template <class T>
T read(const void* value) {
  return present(static_cast<const T*>(value));
}

template <class Label>
core::Port port_of(Label label, Label Operand::*member) {
  const auto found = std::ranges::find(kOperands, label, member);
  bad_param_unless(found != kOperands.end(), "There is no label ", label, ".");
  return found->port;
}

void set_constant(ConstPack& pack, cudnnFusedOpsConstParamLabel_t label, const void* value) {
  switch (label) {
    case CUDNN_PARAM_BN_MODE:
      pack.bn_mode = read<cudnnBatchNormMode_t>(value);
      break;
    case CUDNN_PARAM_ACTIVATION_DESC:
      pack.activation = copy_of<cudnnActivationStruct>(value);
      break;
    case CUDNN_PARAM_CONV_DESC:
      pack.convolution = copy_of<cudnnConvolutionStruct>(value);
      break;
    case CUDNN_PARAM_XDESC:
    case CUDNN_PARAM_YDESC:
    case CUDNN_PARAM_ZDESC:
    case CUDNN_PARAM_WDESC:
    case CUDNN_PARAM_DXDESC:
    case CUDNN_PARAM_DYDESC:
    case CUDNN_PARAM_DZDESC:
    case CUDNN_PARAM_DWDESC:
    case CUDNN_PARAM_YSTATS_DESC:
    case CUDNN_PARAM_BN_EQSCALEBIAS_DESC:
    case CUDNN_PARAM_BN_Z_EQSCALEBIAS_DESC:
    case CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC:
    case CUDNN_PARAM_ACTIVATION_BITMASK_DESC:
      pack.tensors.erase(label);
      if (value != nullptr) pack.tensors[label] = read<cudnnTensorStruct>(value);
      break;
    default: {
      const core::Port port = port_of(label, &Operand::placeholder);
      const auto placeholder = read<cudnnFusedOpsPointerPlaceHolder_t>(value);
      pack.placeholders.erase(port);
      if (placeholder != CUDNN_PTR_NULL) pack.placeholders[port] = placeholder;
    }
  }
}

void set_variant(VariantPack& pack, cudnnFusedOpsVariantParamLabel_t label, void* value) {
  switch (label) {
    case CUDNN_PTR_WORKSPACE:
      pack.workspace = value;
      break;
    case CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES:
      pack.workspace_bytes = read<std::size_t>(value);
      break;
    case CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT:
      pack.count = read<std::int64_t>(value);
      break;
    case CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR:
      pack.momentum = read<double>(value);
      break;
    case CUDNN_SCALAR_DOUBLE_BN_EPSILON:
      pack.eps = read<double>(value);
      break;
    default:
      pack.pointers[port_of(label, &Operand::pointer)] = value;
  }
}

}  // namespace
}  // namespace twinfuse::stand_in

using namespace twinfuse::stand_in;

cudnnStatus_t cudnnCreateFusedOpsConstParamPack(cudnnFusedOpsConstParamPack_t* constPack,
                                                cudnnFusedOps_t ops) {
  return create(constPack, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsConstParamPack(cudnnFusedOpsConstParamPack_t constPack) {
  return destroy(constPack);
}

cudnnStatus_t cudnnSetFusedOpsConstParamPackAttribute(cudnnFusedOpsConstParamPack_t constPack,
                                                      cudnnFusedOpsConstParamLabel_t paramLabel,
                                                      const void* param) {
  return status_of([&] { set_constant(present(constPack), paramLabel, param); });
}

cudnnStatus_t cudnnCreateFusedOpsVariantParamPack(cudnnFusedOpsVariantParamPack_t* varPack,
                                                  cudnnFusedOps_t ops) {
  return create(varPack, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsVariantParamPack(cudnnFusedOpsVariantParamPack_t varPack) {
  return destroy(varPack);
}

cudnnStatus_t cudnnSetFusedOpsVariantParamPackAttribute(cudnnFusedOpsVariantParamPack_t varPack,
                                                        cudnnFusedOpsVariantParamLabel_t paramLabel,
                                                        void* ptr) {
  return status_of([&] { set_variant(present(varPack), paramLabel, ptr); });
}
