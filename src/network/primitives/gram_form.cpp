#include "network/primitives/gram_form.hpp"

#include "network/primitives/absorbed_bias.hpp"
#include "network/primitives/batch_norm.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

// `op` with the convolution's shape and type.
Op like(const Saved& conv, Op op) {
  op.shape = conv.op.shape;
  op.dtype = conv.op.dtype;
  return op;
}

}  // namespace

Binding write_pivoted_input(ForwardWriter& out, NodeId value) {
  OpenOp tail = out.take(value);
  tail.op.epilogue.pivoted = true;
  const Binding made = out.close(value, tail);
  return {{kX, made[kY]}, {kPivot, made[kPivot]}};
}

Binding write_gram_moments(ForwardWriter& out, NodeId norm, const Binding& tensors) {
  const NodeId conv = out.input(norm);
  const Saved& saved = out.saved(conv);
  Op gram = like(saved, {.kind = OpKind::kProducts, .gram = true});
  gram.shape.k = gram.shape.c;
  const Binding made =
      out.add(conv, like(saved, {.kind = OpKind::kGramMoments, .epilogue = {.moments = Moments::kCentred}}),
              out.add(conv, gram, saved.tensors));
  return tensors.with({{kMoment1, made[kMoment1]},
                       {kMoment2, made[kMoment2]},
                       {kShift, made[kShift]},
                       {kSums, made[kSums]},
                       {kWCov, made[kWCov]}});
}

Binding write_gram_gradients(BackwardWriter& out, NodeId norm, TensorId dy) {
  const NodeId conv = out.input(norm);
  const Saved& saved = out.saved(conv);
  const Binding& own = norm_tensors(out, norm);
  const Binding products = out.add(conv, like(saved, {.kind = OpKind::kProducts}),
                                   {{kX, saved.tensors[kX]}, {kDy, dy}, {kSums, own[kDBeta]}});
  write_absorbed_bias_gradient(out, norm);
  const Binding weights = out.add(
      conv, like(saved, {.kind = OpKind::kGramWeights}),
      own.with({{kW, saved.tensors[kW]}, {kProducts, products[kProducts]}, {kDw, out.gradient(conv, 0)}}));
  return out
      .add(conv, like(saved, {.kind = OpKind::kGramCorrection}),
           weights.with({{kScale, kNoTensor}, {kBias, kNoTensor}}))
      .with({{kW, weights[kScaledW]}, {kDy, dy}, {kZ, saved.tensors[kX]}});
}

}  // namespace twinfuse::core
