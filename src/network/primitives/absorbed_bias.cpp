#include "network/primitives/absorbed_bias.hpp"

#include "network/primitives/batch_norm.hpp"

namespace twinfuse::core {
using enum Port;

TensorId absorbed_bias(const Writer& out, NodeId norm) {
  const NodeId conv = out.topology().conv_before(norm);
  return conv != kNoNode && out.network().as<Conv>(conv)->bias ? out.parameter(conv, 1) : kNoTensor;
}

Binding absorb_bias(ForwardWriter& out, NodeId norm, Binding tensors) {
  const TensorId bias = absorbed_bias(out, norm), mean = tensors[kRunningMean];
  if (bias == kNoTensor) return tensors;
  const NodeId conv = out.input(norm);
  if (synchronizes(out, norm)) {
    // An exchange adds it by itself, as it alone knows whether there was a batch.
    tensors[kShift] = bias;
  } else if (trains(out.network(), norm)) {  // It shows in the running mean alone, after the batch's own.
    const double momentum = out.network().as<BatchNormalize>(norm)->options.momentum;
    out.add_at_end_of_block({conv,
                             out.per_channel(norm, {.kind = OpKind::kAdd, .epilogue = {.alpha = momentum}}),
                             {{kX, bias}, {kY, mean}}});
  } else {
    const Op less = out.per_channel(norm, {.kind = OpKind::kBias, .epilogue = {.alpha = -1}});
    tensors[kRunningMean] = out.add(conv, less, {{kX, bias}, {kBeta, mean}})[kY];
  }
  return tensors;
}

// dbeta times the folded scale when frozen; times zero in training, which still passes on a NaN.
void write_absorbed_bias_gradient(BackwardWriter& out, NodeId norm) {
  if (absorbed_bias(out, norm) == kNoTensor) return;
  const NodeId conv = out.input(norm);
  const Binding& tensors = norm_tensors(out, norm);
  const Op frozen{.kind = OpKind::kTailGrad, .mode = Mode::kFrozen},
      training{.kind = OpKind::kCopy, .epilogue = {.alpha = 0}};
  out.add(conv, out.per_channel(norm, trains(out.network(), norm) ? training : frozen),
          tensors.with({{kDy, tensors[kDBeta]},
                        {kDx, out.gradient(conv, 1)},
                        {kX, tensors[kDBeta]},
                        {kY, out.gradient(conv, 1)}}));
}

}  // namespace twinfuse::core
