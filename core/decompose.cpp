#include "core/decompose.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

// An op of another kind on the same input, with default options.
Op on_input(const Op& op, OpKind kind) {
  return {.kind = kind, .shape = op.shape.input(), .dtype = op.dtype};
}

void split_convolution(const Op& op, const Binding& own, Program& program) {
  Op simpler = op;
  if (op.moments != Moments::kNone) {
    simpler.moments = Moments::kNone;
    program.add(simpler, own);
    program.add(
        {.kind = OpKind::kStats, .shape = op.shape.output(), .dtype = op.dtype, .moments = op.moments},
        own.with({{kX, own[kY]}}));
  } else if (op.epilogue != Epilogue::kNone) {
    const Op rest{.kind = op.epilogue == Epilogue::kBias ? OpKind::kBias : OpKind::kTail,
                  .shape = op.shape.output(),
                  .dtype = op.dtype,
                  .residual = op.residual,
                  .relu = op.relu,
                  .alpha1 = op.alpha1,
                  .alpha2 = op.alpha2};
    const TensorId plain =
        program.add({op.kind, op.shape, op.dtype, op.tf32}, own.with({{kY, kNoTensor}}))[kY];
    program.add(rest, own.with({{kX, plain}}));
  } else if (op.prologue) {
    Op tail = on_input(op, OpKind::kTail);
    tail.relu = true;
    tail.half_scale = op.half_scale;
    simpler.prologue = simpler.half_scale = false;
    const TensorId activated = program.add(tail, own.with({{kY, kNoTensor}}))[kY];
    program.add(simpler, own.with({{kX, activated}}));
  } else if (op.add || op.bn_sums) {
    simpler.add = simpler.bn_sums = false;
    simpler.gate = Gate::kNone;
    const TensorId plain = program.add(simpler, own.with({{kDx, kNoTensor}}))[kDx];
    if (op.add) {
      program.add(on_input(op, OpKind::kAdd), {{kX, plain}, {kY, own[kDx]}});
      return;
    }
    Op gate = on_input(op, OpKind::kReluGrad);
    gate.gate = op.gate;
    program.add(gate, own.with({{kDy, plain}}));
    program.add(on_input(op, OpKind::kBnSums), own.with({{kDy, own[kDx]}}));
  }
}

void split_tail(const Op& op, const Binding& own, Program& program) {
  if (op.has_mask()) {
    Op unmasked = op, mask = on_input(op, OpKind::kReluMask);
    unmasked.gate = Gate::kNone;
    mask.gate = op.gate;
    program.add(unmasked, own);
    program.add(mask, own);
  } else if (op.kind == OpKind::kNorm) {
    Op stats = on_input(op, OpKind::kStats), tail = on_input(op, OpKind::kTail);
    stats.moments = Moments::kCentred;
    Op finalize = stats;
    finalize.kind = OpKind::kFinalize;
    finalize.eps = op.eps;
    finalize.momentum = op.momentum;
    tail.residual = op.residual;
    tail.relu = op.relu;
    program.add(tail, program.add(finalize, program.add(stats, own)));
  }
}

void split_gradient(const Op& op, const Binding& own, Program& program) {
  if (op.gate != Gate::kNone) {
    Op gate = on_input(op, OpKind::kReluGrad), ungated = op;
    gate.gate = op.gate;
    ungated.gate = Gate::kNone;
    ungated.fork = false;
    const TensorId gated = program.add(gate, own.with({{kDx, own[kDz]}}))[kDx];
    program.add(ungated, own.with({{kDy, gated}}));
  } else if (op.fork) {
    Op unforked = op;
    unforked.fork = false;
    program.add(on_input(op, OpKind::kReluGrad), own.with({{kDx, own[kDz]}}));
    program.add(unforked, own);
  } else if (op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain) {
    program.add(on_input(op, OpKind::kBnApply), program.add(on_input(op, OpKind::kBnSums), own));
  }
}

}  // namespace

std::optional<Program> decompose(const Op& op) {
  Program program;
  program.tensor_bytes.resize(kPortCount);
  Binding own;
  for (const PortInfo& info : ports(op)) {
    own[info.port] = static_cast<TensorId>(info.port);
    program.tensor_bytes[own[info.port]] = info.bytes();
  }
  if (op.is_convolution()) split_convolution(op, own, program);
  if (op.kind == OpKind::kTail || op.kind == OpKind::kNorm) split_tail(op, own, program);
  if (op.kind == OpKind::kTailGrad || op.kind == OpKind::kBnSums) split_gradient(op, own, program);
  if (program.steps.empty()) return std::nullopt;
  return program;
}

}  // namespace twinfuse::core
