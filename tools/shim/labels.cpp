#include "shim/labels.hpp"

#include <algorithm>
#include <array>

#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

#define TWINFUSE_TENSOR(port, stem, descriptor, ops)                                                       \
  TensorLabels {                                                                                           \
    core::Port::port, CUDNN_PTR_##stem, CUDNN_PARAM_##stem##_PLACEHOLDER, CUDNN_PARAM_##descriptor, #stem, \
        ops                                                                                                \
  }
constexpr std::array kTensors{
    TWINFUSE_TENSOR(kX, XDATA, XDESC, "01456"),
    TWINFUSE_TENSOR(kW, WDATA, WDESC, "04"),
    TWINFUSE_TENSOR(kY, YDATA, YDESC, "045"),
    TWINFUSE_TENSOR(kZ, ZDATA, ZDESC, "45"),
    TWINFUSE_TENSOR(kDx, DXDATA, DXDESC, "6"),
    TWINFUSE_TENSOR(kDw, DWDATA, DWDESC, "1"),
    TWINFUSE_TENSOR(kDy, DYDATA, DYDESC, "16"),
    TWINFUSE_TENSOR(kDz, DZDATA, DZDESC, "6"),
    TWINFUSE_TENSOR(kScale, BN_EQSCALE, BN_EQSCALEBIAS_DESC, "012345"),
    TWINFUSE_TENSOR(kBias, BN_EQBIAS, BN_EQSCALEBIAS_DESC, "01235"),
    TWINFUSE_TENSOR(kZScale, BN_Z_EQSCALE, BN_Z_EQSCALEBIAS_DESC, "45"),
    TWINFUSE_TENSOR(kZBias, BN_Z_EQBIAS, BN_Z_EQSCALEBIAS_DESC, "45"),
    TWINFUSE_TENSOR(kMoment1, YSUM, YSTATS_DESC, "02"),
    TWINFUSE_TENSOR(kMoment2, YSQSUM, YSTATS_DESC, "02"),
    TWINFUSE_TENSOR(kGamma, BN_SCALE, BN_SCALEBIAS_MEANVAR_DESC, "236"),
    TWINFUSE_TENSOR(kBeta, BN_BIAS, BN_SCALEBIAS_MEANVAR_DESC, "236"),
    TWINFUSE_TENSOR(kMean, BN_SAVED_MEAN, BN_SCALEBIAS_MEANVAR_DESC, "26"),
    TWINFUSE_TENSOR(kInvStd, BN_SAVED_INVSTD, BN_SCALEBIAS_MEANVAR_DESC, "26"),
    TWINFUSE_TENSOR(kRunningMean, BN_RUNNING_MEAN, BN_SCALEBIAS_MEANVAR_DESC, "23"),
    TWINFUSE_TENSOR(kRunningVar, BN_RUNNING_VAR, BN_SCALEBIAS_MEANVAR_DESC, "23"),
    TWINFUSE_TENSOR(kDGamma, BN_DSCALE, BN_SCALEBIAS_MEANVAR_DESC, "6"),
    TWINFUSE_TENSOR(kDBeta, BN_DBIAS, BN_SCALEBIAS_MEANVAR_DESC, "6"),
    TWINFUSE_TENSOR(kMask, ACTIVATION_BITMASK, ACTIVATION_BITMASK_DESC, "56"),
};
#undef TWINFUSE_TENSOR

template <class Label>
struct Other {
  Label label;
  std::string_view name;
  std::string_view ops;
};

#define TWINFUSE_OTHER(label, ops) \
  Other<decltype(label)> { label, #label, ops }
constexpr std::array kOtherConstants{
    TWINFUSE_OTHER(CUDNN_PARAM_BN_MODE, "012356"),
    TWINFUSE_OTHER(CUDNN_PARAM_ACTIVATION_DESC, "01456"),
    TWINFUSE_OTHER(CUDNN_PARAM_CONV_DESC, "014"),
    TWINFUSE_OTHER(CUDNN_PARAM_XDESC, "01456"),
    TWINFUSE_OTHER(CUDNN_PARAM_WDESC, "04"),
    TWINFUSE_OTHER(CUDNN_PARAM_YDESC, "045"),
    TWINFUSE_OTHER(CUDNN_PARAM_ZDESC, "45"),
    TWINFUSE_OTHER(CUDNN_PARAM_DXDESC, "6"),
    TWINFUSE_OTHER(CUDNN_PARAM_DWDESC, "1"),
    TWINFUSE_OTHER(CUDNN_PARAM_DYDESC, "16"),
    TWINFUSE_OTHER(CUDNN_PARAM_DZDESC, "6"),
    TWINFUSE_OTHER(CUDNN_PARAM_BN_EQSCALEBIAS_DESC, "012345"),
    TWINFUSE_OTHER(CUDNN_PARAM_BN_Z_EQSCALEBIAS_DESC, "45"),
    TWINFUSE_OTHER(CUDNN_PARAM_YSTATS_DESC, "02"),
    TWINFUSE_OTHER(CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, "236"),
    TWINFUSE_OTHER(CUDNN_PARAM_ACTIVATION_BITMASK_DESC, "56"),
};
constexpr std::array kOtherVariants{
    TWINFUSE_OTHER(CUDNN_PTR_WORKSPACE, "0123456"),
    TWINFUSE_OTHER(CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, "0123456"),
    TWINFUSE_OTHER(CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT, "2"),
    TWINFUSE_OTHER(CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR, "2"),
    TWINFUSE_OTHER(CUDNN_SCALAR_DOUBLE_BN_EPSILON, "236"),
};
#undef TWINFUSE_OTHER

constexpr std::array<std::string_view, 7> kOpNames{
    "SCALE_BIAS_ACTIVATION_CONV_BNSTATS", "SCALE_BIAS_ACTIVATION_WGRAD",
    "BN_FINALIZE_STATISTICS_TRAINING",    "BN_FINALIZE_STATISTICS_INFERENCE",
    "CONV_SCALE_BIAS_ADD_ACTIVATION",     "SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK",
    "DACTIVATION_FORK_DBATCHNORM"};

template <class Row, std::size_t kRows, class Key>
const Row* find(const std::array<Row, kRows>& table, Key key, Key Row::*column) {
  const auto* found = std::ranges::find(table, key, column);
  return found == table.end() ? nullptr : found;
}

const TensorLabels* tensor_of(ConstLabel label) { return find(kTensors, label, &TensorLabels::placeholder); }
const TensorLabels* tensor_of(VariantLabel label) { return find(kTensors, label, &TensorLabels::pointer); }
const auto* other_of(ConstLabel label) { return find(kOtherConstants, label, &Other<ConstLabel>::label); }
const auto* other_of(VariantLabel label) { return find(kOtherVariants, label, &Other<VariantLabel>::label); }

template <class Label>
std::string name_of(Label label, const char* prefix, const char* suffix) {
  if (const TensorLabels* tensor = tensor_of(label)) return core::text(prefix, tensor->stem, suffix);
  if (const auto* other = other_of(label)) return std::string(other->name);
  return core::text("label ", static_cast<int>(label));
}

template <class Label>
void require_among_ops(cudnnFusedOps_t op, Label label) {
  std::string_view ops;
  if (const TensorLabels* tensor = tensor_of(label)) ops = tensor->ops;
  if (const auto* other = other_of(label)) ops = other->ops;
  if (ops.find(static_cast<char>('0' + op)) == std::string_view::npos)
    bad_param(name(op), " does not take ", name(label), ".");
}

}  // namespace

std::span<const TensorLabels> all_tensors() { return kTensors; }

const TensorLabels& labels_of(core::Port port) {
  return *std::ranges::find(kTensors, port, &TensorLabels::port);
}

const TensorLabels* tensor_at(VariantLabel pointer) { return tensor_of(pointer); }

bool is_descriptor(ConstLabel label) { return label != CUDNN_PARAM_BN_MODE && other_of(label) != nullptr; }

std::string name(ConstLabel label) { return name_of(label, "CUDNN_PARAM_", "_PLACEHOLDER"); }

std::string name(VariantLabel label) { return name_of(label, "CUDNN_PTR_", ""); }

std::string name(cudnnFusedOps_t op) { return core::text("CUDNN_FUSED_", kOpNames.at(op)); }

void require_known(cudnnFusedOps_t op) {
  if (static_cast<unsigned>(op) >= kOpNames.size())
    bad_param("There is no fused op ", static_cast<int>(op), "; they go from 0 to 6.");
}

void require_taken(cudnnFusedOps_t op, ConstLabel label) { require_among_ops(op, label); }

void require_taken(cudnnFusedOps_t op, VariantLabel label) { require_among_ops(op, label); }

}  // namespace twinfuse::shim
