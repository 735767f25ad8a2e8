#include "ops/decompose.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

// An op of another kind on the same input, with default options.
Op on_input(const Op& op, OpKind kind) {
  return {.kind = kind, .shape = op.shape.input(), .dtype = op.dtype};
}

// The op without its mask, which is then taken from y.
void split_mask(const Op& op, const Geometry& output, const Binding& own, Program& program) {
  Op unmasked = op;
  unmasked.gate = Gate::kNone;
  program.add(unmasked, own);
  program.add({.kind = OpKind::kReluMask, .shape = output, .dtype = op.dtype, .gate = op.gate}, own);
}

void split_prologue(const Op& op, const Binding& own, Program& program) {
  Op tail = on_input(op, OpKind::kTail), simpler = op;
  tail.relu = true;
  tail.half_scale = op.half_scale;
  simpler.prologue = simpler.half_scale = false;
  const TensorId activated = program.add(tail, own.with({{kY, kNoTensor}}))[kY];
  program.add(simpler, own.with({{kX, activated}}));
}

// The correction goes into dx first, and the rest adds to it there.
void split_correction(const Op& op, const Binding& own, Program& program) {
  Op correction{OpKind::kConvForward, op.shape, op.dtype, op.tf32}, rest = op;
  correction.shape.k = op.shape.c;
  correction.epilogue = Epilogue::kScaleBias;
  rest.corrected = false;
  rest.add = true;
  program.add(correction, own.with({{kX, own[kZ]}, {kW, own[kCorrection]}, {kY, own[kDx]}}));
  program.add(rest, own);
}

void split_data_gradient(const Op& op, const Binding& own, Program& program) {
  const TensorId plain =
      program.add({op.kind, op.shape, op.dtype, op.tf32}, own.with({{kDx, kNoTensor}}))[kDx];
  if (op.gate == Gate::kNone) {
    program.add(on_input(op, OpKind::kAdd), {{kX, plain}, {kY, own[kDx]}});
    return;
  }
  Op rest = on_input(op, OpKind::kReluGrad);
  rest.gate = op.gate;
  rest.add = op.add;
  rest.bn_sums = op.bn_sums;
  program.add(rest, own.with({{kDy, plain}}));
}

void split_convolution(const Op& op, const Binding& own, Program& program) {
  if (op.moments != Moments::kNone) {
    Op simpler = op;
    simpler.moments = Moments::kNone;
    program.add(simpler, own);
    program.add(
        {.kind = OpKind::kStats, .shape = op.shape.output(), .dtype = op.dtype, .moments = op.moments},
        own.with({{kX, own[kY]}}));
  } else if (op.kind == OpKind::kConvForward && op.has_mask()) {
    split_mask(op, op.shape.output(), own, program);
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
    split_prologue(op, own, program);
  } else if (op.corrected) {
    split_correction(op, own, program);
  } else if (op.add || op.gate != Gate::kNone) {
    split_data_gradient(op, own, program);
  }
}

void split_tail(const Op& op, const Binding& own, Program& program) {
  if (op.passes_zero) return;  // Its mask cannot be taken from y.
  if (op.has_mask()) {
    split_mask(op, op.shape.input(), own, program);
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

// Only kReluGrad with sums can recompute a gate and add as well, so that one stays whole.
void split_gate(const Op& op, const Binding& own, Program& program) {
  if (!op.bn_sums || (op.add && op.gate == Gate::kRecompute)) return;
  Op gate = op;
  gate.bn_sums = false;
  program.add(gate, own);
  program.add(on_input(op, OpKind::kBnSums), own.with({{kDy, own[kDx]}}));
}

void split_gradient(const Op& op, const Binding& own, Program& program) {
  if (op.pooled) {
    Op rest = op;
    rest.pooled = false;
    rest.shape = op.shape.input();
    const TensorId spread =
        program.add({OpKind::kMaxPoolGrad, op.shape, op.dtype}, own.with({{kDx, kNoTensor}}))[kDx];
    program.add(rest, own.with({{kDy, spread}}));
  } else if (op.gate != Gate::kNone) {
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
  if (op.kind == OpKind::kReluGrad) split_gate(op, own, program);
  if (op.kind == OpKind::kMaxPool && op.prologue) split_prologue(op, own, program);
  if (program.steps.empty()) return std::nullopt;
  return program;
}

}  // namespace twinfuse::core
