#include "network/primitives/batch_norm.hpp"

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "network/primitives/absorbed_bias.hpp"
#include "network/primitives/gram_form.hpp"
#include "network/primitives/shared_statistics.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

// What the finalizing op reads.
Moments moments_of(const Writer& out, NodeId norm) {
  if (!trains(out.network(), norm) || out.form(norm) == Form::kNorm) return Moments::kNone;
  const bool raw = is_16_bit(out.settings().dtype) && out.form(norm) != Form::kPlain && !out.settings().mixed;
  return raw ? Moments::kRaw : Moments::kCentred;
}

// Returns `tensors` with the norm's input as x, and its moments. A convolution takes those as it writes.
Binding write_input(ForwardWriter& out, NodeId norm, const Binding& tensors) {
  const NodeId x = out.input(norm);
  const Moments moments = moments_of(out, norm);
  if (out.topology().conv_before(norm) != kNoNode) {
    OpenOp conv = out.take(x);
    conv.op.epilogue.moments = moments;
    const Binding made = out.close(x, conv);
    return tensors.with({{kX, made[kY]}, {kMoment1, made[kMoment1]}, {kMoment2, made[kMoment2]}});
  }
  const Binding with_x = tensors.with({{kX, out.tensor(x)}});
  if (moments == Moments::kNone) return with_x;
  // A guard may change raw sums in place, so no two norms share those.
  const Binding taken =
      moments == Moments::kCentred
          ? write_shared_moments(out, norm)
          : out.add(norm, out.on(norm, {.kind = OpKind::kStats, .epilogue = {.moments = moments}}), with_x);
  return with_x.with({{kMoment1, taken[kMoment1]}, {kMoment2, taken[kMoment2]}});
}

// Its own, or constants in the place of those that it lacks.
Binding write_parameters(ForwardWriter& out, NodeId norm, const BatchNormalize& kind) {
  int next = 0;
  const auto own_or = [&](bool own, double value) {
    return own ? out.parameter(norm, next++)
               : out.add(norm, out.per_channel(norm, {.kind = OpKind::kFill, .epilogue = {.alpha = value}}),
                         {})[kY];
  };
  return {{kGamma, own_or(kind.affine, 1)},
          {kBeta, own_or(kind.affine, 0)},
          {kRunningMean, own_or(kind.running, 0)},
          {kRunningVar, own_or(kind.running, 1)}};
}

// kTailGrad in three steps: its prologue and this rank's sums, the exchange, and dx.
Binding write_synchronized_gradient(BackwardWriter& out, NodeId norm, const Prologue& stages,
                                    Binding tensors) {
  const auto add = [&](const Op& op, const Binding& on) { return out.add(norm, out.on(norm, op), on); };
  const bool gates = stages.activation.present(), with_sums = gates && stages.factor == Factor::kNone;
  if (gates || stages.fork) {
    tensors[kDz] = add({.kind = OpKind::kActivationGrad,
                        .epilogue = {.activation = stages.activation, .bn_sums = with_sums}},
                       tensors.with({{kDx, tensors[kDz]}}))[kDx];
  }
  tensors[kDy] = out.multiplied(norm, tensors[gates ? kDz : kDy], stages.factor, tensors[kFactor]);
  if (!with_sums) add({.kind = OpKind::kBnSums, .mode = Mode::kFrozen}, tensors);
  return add({.kind = OpKind::kBnApply}, add({.kind = OpKind::kSyncCoefficients}, tensors));
}

// dgamma and dbeta alone. As a step of their own, they are skipped in a call that does not want them.
void write_sums(BackwardWriter& out, NodeId norm, Prologue stages, Binding tensors) {
  if (out.form(norm) == Form::kEpilogue) {
    const NodeId conv = out.input(norm);
    tensors[kX] = out.add(conv, out.saved(conv).op, out.saved(conv).tensors)[kY];
  }
  stages.fork = false;
  out.add(norm, out.on(norm, {.kind = OpKind::kBnSums, .mode = Mode::kFrozen, .prologue = stages}), tensors);
}

}  // namespace

Shape BatchNormalize::shape(const ShapeQuery& query) const {
  const Shape& input = query.inputs[0];
  require(
      mode() != Mode::kTrain || input[0] * input[1] * input[2] != 1 ||
          (query.synchronized && options.mode == Mode::kTrain),
      subject(query.path),
      " would train on one value per channel, which has no variance. Use a larger batch, or frozen mode.");
  return input;
}

std::vector<ParameterInfo> BatchNormalize::parameters() const {
  std::vector<ParameterInfo> all{{"weight", ParameterKind::kBnWeight, {channels}},
                                 {"bias", ParameterKind::kBnBias, {channels}},
                                 {"running_mean", ParameterKind::kRunningMean, {channels}},
                                 {"running_var", ParameterKind::kRunningVar, {channels}}};
  std::erase_if(all, [&](const ParameterInfo& each) { return !(each.trainable() ? affine : running); });
  return all;
}

void BatchNormalize::forward(ForwardWriter& out, NodeId node) const {
  const Form form = out.form(node);
  Binding& tensors = out.saved(node).tensors;
  tensors = write_parameters(out, node, *this);
  if (form == Form::kGram) tensors = write_gram_moments(out, node, tensors);
  if (!runs_in_convolution(form)) tensors = write_input(out, node, tensors);
  tensors = absorb_bias(out, node, tensors);

  if (form == Form::kNorm) {
    const Op norm = out.on(node, {.kind = OpKind::kNorm, .eps = options.eps, .momentum = options.momentum});
    for (const Port port : {kMean, kInvStd})
      tensors[port] = out.new_tensor(channels * size_of(norm.stat_dtype()));
    return out.define(node, {node, norm, tensors, node});
  }
  const Moments moments = moments_of(out, node);
  const bool half_scale = moments == Moments::kRaw && out.settings().dtype == DType::kF16 &&
                          (form == Form::kHalfScale || form == Form::kFolded);
  const bool exchanges = synchronizes(out, node);
  tensors =
      out.add(node,
              out.on(node, {.kind = exchanges ? OpKind::kSyncFinalize : OpKind::kFinalize,
                            .half_scale = half_scale,
                            .mode = mode(),
                            .eps = options.eps,
                            .momentum = mode() == Mode::kTrain ? options.momentum : 0,
                            .prologue = {.moments = moments,
                                         .shifted = (exchanges && absorbed_bias(out, node) != kNoTensor) ||
                                                    (form == Form::kGram)}}),
              tensors);
  if (!runs_in_convolution(form))
    return out.define(node,
                      {node, out.on(node, {.kind = OpKind::kTail, .half_scale = half_scale}), tensors, node});
  OpenOp conv = out.take(out.input(node));
  conv.op.epilogue.affine = Affine::kScaleBias;
  out.define(node, {conv.node, conv.op,
                    conv.tensors.with({{kScale, tensors[kScale]}, {kBias, tensors[kBias]}}), node});
}

void BatchNormalize::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  for (const int i : {0, 1}) {
    out.saved(node).tensors[i == 0 ? kDGamma : kDBeta] =
        affine ? out.gradient(node, i) : out.new_tensor(channels * size_of(out.per_channel(node, {}).dtype));
  }
  if (out.form(node) == Form::kGram) {  // The convolution's rule does the rest.
    const TensorId gated = out.gated(node, gradient, gradient.fork);
    out.deliver(node, gradient.fork, gated);
    return out.hand_on(x, {out.multiplied(node, gated, gradient.factor, gradient.factors)});
  }
  const Prologue stages{
      .activation = gradient.gate, .fork = out.wants(gradient.fork), .factor = gradient.factor};
  Binding tensors = norm_tensors(out, node).with({{kDy, gradient.dy},
                                                  {kMask, out.mask(node, gradient)},
                                                  {kU, gradient.decisions[kU]},
                                                  {kFactor, gradient.factors},
                                                  {kDz, out.claim(gradient.fork)},
                                                  {kDx, out.claim(x)}});
  const bool only_sums = !out.wants(x) && !stages.fork;
  const bool frozen_sums =
      (affine && out.settings().frozen_bn_gradients) || absorbed_bias(out, node) != kNoTensor;
  if (mode() == Mode::kTrain ? only_sums : frozen_sums) write_sums(out, node, stages, tensors);
  if (only_sums) return;
  tensors = synchronizes(out, node)
                ? write_synchronized_gradient(out, node, stages, tensors)
                : out.add(node, out.on(node, {.kind = OpKind::kTailGrad, .mode = mode(), .prologue = stages}),
                          tensors);
  out.deliver(node, gradient.fork, tensors[kDz]);
  out.deliver(node, x, tensors[kDx]);
}

}  // namespace twinfuse::core
