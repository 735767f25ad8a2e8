// Which const packs make a plan, and the op that each stands for.
#include "ops/mask.hpp"
#include "stand_in/fused.hpp"

namespace twinfuse::stand_in {
namespace {

using enum core::Port;
using core::Op;
using core::OpKind;
using Label = cudnnFusedOpsConstParamLabel_t;

bool has_prologue(const ConstPack& pack) { return pack.declares(kScale) || pack.declares(kBias); }

bool has_statistics(const ConstPack& pack) { return pack.declares(kMoment1) || pack.declares(kMoment2); }

bool has_relu(const ConstPack& pack) {
  if (!pack.activation || pack.activation->mode == CUDNN_ACTIVATION_IDENTITY) return false;
  not_supported_unless(pack.activation->mode == CUDNN_ACTIVATION_RELU, "The activation is not ReLU.");
  return true;
}

const cudnnTensorStruct& tensor(const ConstPack& pack, Label label) {
  bad_param_unless(pack.tensors.contains(label), "The descriptor with label ", label, " is missing.");
  return pack.tensors.at(label);
}

void require_like_x(const ConstPack& pack, Label label) {
  const cudnnTensorStruct &x = tensor(pack, CUDNN_PARAM_XDESC), &other = tensor(pack, label);
  bad_param_unless(shape_of(other).input_shape() == shape_of(x).input_shape() && other.type == x.type,
                   "The descriptor with label ", label, " differs from that of x.");
}

void require_per_channel(const ConstPack& pack, Label label, std::int64_t channels, DType dtype) {
  const cudnnTensorStruct& values = tensor(pack, label);
  bad_param_unless(values.dims == Shape{1, channels, 1, 1}, "The descriptor with label ", label,
                   " is not 1 x ", channels, " x 1 x 1.");
  bad_param_unless(pack.bn_mode != CUDNN_BATCHNORM_PER_ACTIVATION, "The BN mode is not spatial.");
  not_supported_unless(dtype_of(values) == dtype, "The descriptor with label ", label, " is not ",
                       to_string(dtype), ".");
}

// A scale and bias have the activations' type, which may not be bf16.
void require_scale(const ConstPack& pack, Label label, Op& op) {
  not_supported_unless(op.dtype != DType::kBF16, "There is no scale and bias in bf16.");
  require_per_channel(pack, label, op.shape.c, op.dtype);
  op.half_scale = op.dtype == DType::kF16;
}

void require_mask(const ConstPack& pack, Op& op) {
  const cudnnTensorStruct& mask = tensor(pack, CUDNN_PARAM_ACTIVATION_BITMASK_DESC);
  const Shape dims{core::round_up(op.shape.rows(), 32), core::round_up(op.shape.c, 64) / 32, 1};
  bad_param_unless(mask.dims == dims && mask.type == CUDNN_DATA_INT32 && mask.format == CUDNN_TENSOR_NHWC,
                   "The mask is not ", core::shape_text(dims), " in int32 and NHWC.");
  op.set_activation(op.activation().with(core::Gate::kLegacyWords));
}

Op convolution(const ConstPack& pack, OpKind kind, Label filter, Label output) {
  bad_param_unless(pack.convolution.has_value(), "The convolution descriptor is missing.");
  Op op = convolution_op(kind, tensor(pack, CUDNN_PARAM_XDESC), tensor(pack, filter), *pack.convolution,
                         tensor(pack, output));
  op.prologue = core::norm_prologue(core::relu_if(has_prologue(pack)));
  not_supported_unless(op.prologue.affine == has_relu(pack),
                       "The stand-in's prologue is scale, bias and ReLU together.");
  if (op.prologue.affine) require_scale(pack, CUDNN_PARAM_BN_EQSCALEBIAS_DESC, op);
  return op;
}

Op conv_forward(const ConstPack& pack) {
  Op op = convolution(pack, OpKind::kConvForward, CUDNN_PARAM_WDESC, CUDNN_PARAM_YDESC);
  if (!has_statistics(pack)) return op;
  require_per_channel(pack, CUDNN_PARAM_YSTATS_DESC, op.shape.k, DType::kF32);
  // cuDNN gives no reason either.
  not_supported_unless(accepts_statistics() && op.dtype == DType::kF16, "");
  op.epilogue.moments = core::Moments::kRaw;
  return op;
}

Op finalize(const ConstPack& pack, Mode mode) {
  const cudnnTensorStruct& scale = tensor(pack, CUDNN_PARAM_BN_EQSCALEBIAS_DESC);
  Op op{.kind = OpKind::kFinalize, .shape = shape_of(scale), .dtype = dtype_of(scale), .mode = mode};
  require_scale(pack, CUDNN_PARAM_BN_EQSCALEBIAS_DESC, op);
  require_per_channel(pack, CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, op.shape.c, DType::kF32);
  if (mode == Mode::kEval) return op;
  require_per_channel(pack, CUDNN_PARAM_YSTATS_DESC, op.shape.c, DType::kF32);
  op.epilogue.moments = core::Moments::kRaw;
  return op;
}

Op elementwise(const ConstPack& pack, OpKind kind) {
  const cudnnTensorStruct& x = tensor(pack, CUDNN_PARAM_XDESC);
  return {.kind = kind, .shape = shape_of(x), .dtype = dtype_of(x)};
}

Op tail(const ConstPack& pack) {
  Op op = elementwise(pack, OpKind::kTail);
  op.epilogue.activation = core::relu_if(has_relu(pack));
  require_like_x(pack, CUDNN_PARAM_YDESC);
  require_scale(pack, CUDNN_PARAM_BN_EQSCALEBIAS_DESC, op);
  if (pack.declares(kZ)) {
    require_like_x(pack, CUDNN_PARAM_ZDESC);
    op.epilogue.residual = core::Residual::kPlain;
  }
  if (pack.declares(kZScale) || pack.declares(kZBias)) {
    require_scale(pack, CUDNN_PARAM_BN_Z_EQSCALEBIAS_DESC, op);
    op.epilogue.residual = core::Residual::kScaled;
  }
  if (pack.declares(kMask)) require_mask(pack, op);
  op.epilogue.activation.passes_zero = op.has_mask();
  return op;
}

// Without dz, cuDNN recomputes the ReLU from x even if it is given a mask.
Op tail_grad(const ConstPack& pack) {
  Op op = elementwise(pack, OpKind::kTailGrad);
  op.prologue.fork = pack.declares(kDz);
  require_like_x(pack, CUDNN_PARAM_DYDESC);
  require_like_x(pack, CUDNN_PARAM_DXDESC);
  if (op.prologue.fork) require_like_x(pack, CUDNN_PARAM_DZDESC);
  require_per_channel(pack, CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, op.shape.c, DType::kF32);
  if (has_relu(pack)) op.set_activation(core::gated_relu(core::Gate::kRecompute));
  if (has_relu(pack) && op.prologue.fork) require_mask(pack, op);
  return op;
}

Op op_of(const ConstPack& pack) {
  switch (pack.ops) {
    case CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS:
      return conv_forward(pack);
    case CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD:
      return convolution(pack, OpKind::kWeightGrad, CUDNN_PARAM_DWDESC, CUDNN_PARAM_DYDESC);
    case CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING:
      return finalize(pack, Mode::kTrain);
    case CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE:
      return finalize(pack, Mode::kEval);
    case CUDNN_FUSED_SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK:
      return tail(pack);
    case CUDNN_FUSED_DACTIVATION_FORK_DBATCHNORM:
      return tail_grad(pack);
    default:
      throw Failure(CUDNN_STATUS_NOT_SUPPORTED, "The op is reserved.");
  }
}

bool is_optional(const Op& op, core::Port port) {
  return op.kind == OpKind::kFinalize && op.mode == Mode::kTrain &&
         (port == kMean || port == kInvStd || port == kRunningMean || port == kRunningVar);
}

}  // namespace

std::string title(const ConstPack& pack) {
  const bool forward = pack.ops == CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS;
  const bool convolves = forward || pack.ops == CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD;
  return core::text("op", pack.ops, forward ? core::text(" stats=", has_statistics(pack)) : "",
                    convolves ? core::text(" prologue=", has_prologue(pack)) : "");
}

Op translate(const ConstPack& pack) {
  const Op op = op_of(pack);
  for (const core::PortInfo& info : core::ports(op)) {
    bad_param_unless(pack.declares(info.port) || is_optional(op, info.port), "The placeholder for ",
                     core::name(info.port), " is null.");
  }
  return op;
}

}  // namespace twinfuse::stand_in
