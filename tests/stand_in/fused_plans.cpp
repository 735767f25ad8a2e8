// Making and executing fused plans, with the faults and surprises that cuDNN has.
#include <cstring>

#include "stand_in/fused.hpp"

namespace twinfuse::stand_in {
namespace {

using enum core::Port;
using core::Args;
using core::Op;
using core::OpKind;

void make(cudnnFusedOpsPlanStruct& plan, const ConstPack& pack, std::size_t& workspace_bytes) {
  bad_param_unless(plan.ops == pack.ops, "The plan and the const pack are for different ops.");
  plan.made_from.reset();
  plan.op = translate(pack);
  plan.made_from = pack;
  workspace_bytes = plan.op.kind == OpKind::kConvForward ? kWorkspaceBytes : 0;
}

// A pointer that has no placeholder is left out.
Args declared_pointers(const ConstPack& constants, const Op& op, const VariantPack& variants) {
  Args args;
  for (const auto& [port, placeholder] : constants.placeholders) {
    const std::size_t element = port == kMask ? sizeof(std::int32_t) : size_of(core::port_dtype(op, port));
    const std::size_t alignment = placeholder == CUDNN_PTR_16B_ALIGNED ? 16 : element;
    args[port] = variants.pointers[port];
    bad_param_unless(args[port] != nullptr && reinterpret_cast<std::uintptr_t>(args[port]) % alignment == 0,
                     "The pointer for ", core::name(port), " is null or not aligned to ", alignment,
                     " bytes.");
  }
  return args;
}

// cuDNN's prologue succeeds with wrong numbers on an odd channel count. This one loses the last channel.
void convolve(const Op& op, Args args) {
  std::map<core::Port, std::vector<std::byte>> spoilt;
  if (op.prologue.affine && op.shape.c % 2 == 1) {
    const std::size_t element = size_of(op.scale_dtype());
    for (const core::Port port : {kScale, kBias}) {
      spoilt[port].resize(op.shape.c * element);
      args[port] = std::memcpy(spoilt[port].data(), args[port], (op.shape.c - 1) * element);
    }
  }
  compute(op, args);
}

void finalize(Op op, const Args& args, const VariantPack& variants) {
  op.eps = variants.eps.value_or(-1);
  bad_param_unless(op.eps >= 0, "Epsilon is missing or negative.");
  if (op.mode == Mode::kTrain) {
    op.shape.n = variants.count.value_or(0);
    bad_param_unless(op.shape.n > 0, "The accumulation count is missing or not positive.");
    bad_param_unless(variants.momentum || args[kRunningMean] == nullptr, "The average factor is missing.");
    op.momentum = variants.momentum.value_or(0);
  }
  compute(op, args);
}

void execute(const cudnnFusedOpsPlanStruct& plan, const VariantPack& variants) {
  bad_param_unless(plan.made_from.has_value(), "The plan has not been made.");
  bad_param_unless(plan.ops == variants.ops, "The plan and the variant pack are for different ops.");
  const Op& op = plan.op;
  const Args args = declared_pointers(*plan.made_from, op, variants);
  if (op.kind == OpKind::kConvForward) use_workspace(variants.workspace, variants.workspace_bytes);
  if (op.is_convolution()) {
    convolve(op, args);
  } else if (op.kind == OpKind::kFinalize) {
    finalize(op, args, variants);
  } else if (op.kind == OpKind::kTail) {
    compute(op, args);
  } else {
    // cuDNN too makes this plan, and refuses it only now.
    not_supported_unless(op.shape.c != 3, "BN backward does not run on 3 channels.");
    compute(op, args);
  }
  record("execute " + title(*plan.made_from));
}

}  // namespace
}  // namespace twinfuse::stand_in

using namespace twinfuse::stand_in;

cudnnStatus_t cudnnCreateFusedOpsPlan(cudnnFusedOpsPlan_t* plan, cudnnFusedOps_t ops) {
  return create(plan, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsPlan(cudnnFusedOpsPlan_t plan) { return destroy(plan); }

cudnnStatus_t cudnnMakeFusedOpsPlan(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                                    cudnnFusedOpsConstParamPack_t constPack, size_t* workspaceSizeInBytes) {
  const cudnnStatus_t status = status_of([&] {
    present(handle);
    make(present(plan), present(constPack), present(workspaceSizeInBytes));
  });
  if (constPack != nullptr)
    record("make " + title(*constPack) + (status == CUDNN_STATUS_SUCCESS ? " ok" : " refused"));
  return status;
}

cudnnStatus_t cudnnFusedOpsExecute(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                                   cudnnFusedOpsVariantParamPack_t varPack) {
  return status_of([&] {
    present(handle);
    execute(present(plan), present(varPack));
  });
}
