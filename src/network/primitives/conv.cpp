#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/primitives/absorbed_bias.hpp"
#include "network/primitives/gram_form.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

Shape Conv::shape(const ShapeQuery& query) const {
  return place(window, query.inputs[0], query.path).output().input_shape();
}

std::vector<ParameterInfo> Conv::parameters() const {
  const Geometry& g = window;
  const std::int64_t fan_in = g.c / g.groups * g.r * g.s;
  std::vector<ParameterInfo> all{
      {"weight", ParameterKind::kConvWeight, {g.k, g.c / g.groups, g.r, g.s}, fan_in}};
  if (linear) all = {{"weight", ParameterKind::kLinearWeight, {g.k, g.c}, fan_in}};
  if (bias) all.push_back({"bias", ParameterKind::kBias, {g.k}, fan_in});
  return all;
}

void Conv::forward(ForwardWriter& out, NodeId node) const {
  const NodeId x = out.input(node), norm = out.topology().norm_after(node);
  Op op{OpKind::kConvForward, place(window, out.shape(x), ""), out.settings().dtype, out.settings().tf32};
  Binding tensors;
  if (out.form(out.topology().previous_norm(norm)) == Form::kFolded) {
    const OpenOp tail = out.take(x);
    op.prologue = norm_prologue(tail.op.epilogue.activation);
    op.half_scale = tail.op.half_scale;
    tensors = {{kX, tail.tensors[kX]}, {kScale, tail.tensors[kScale]}, {kBias, tail.tensors[kBias]}};
  } else if (out.form(norm) == Form::kGram) {
    tensors = write_pivoted_input(out, x);
  } else {
    tensors = {{kX, out.tensor(x)}};
  }
  tensors[kW] = out.parameter(node, 0);
  out.saved(node) = {op, tensors};
  if (bias && norm == kNoNode) {
    op.epilogue.affine = Affine::kBias;
    op.epilogue.alpha = alpha;
    tensors[kBeta] = out.parameter(node, 1);
  }
  out.define(node, {node, op, tensors});
}

void Conv::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node), norm = out.topology().norm_after(node);
  const Saved& saved = out.saved(node);
  const TensorId gated = out.gated(node, gradient);
  if (bias && norm == kNoNode)
    out.add(node, out.on(node, {.kind = OpKind::kBiasGrad}), {{kDy, gated}, {kDBeta, out.gradient(node, 1)}});
  const TensorId dy = out.scaled(node, gated, alpha);

  Op data{OpKind::kDataGrad, saved.op.shape, saved.op.dtype, saved.op.tf32};
  Binding sources{{kW, saved.tensors[kW]}, {kDy, dy}};
  if (out.form(norm) == Form::kGram) {
    data.epilogue.corrected = true;
    sources = write_gram_gradients(out, norm, dy);
  } else {
    write_absorbed_bias_gradient(out, norm);
    Op weight = saved.op;
    weight.kind = OpKind::kWeightGrad;
    out.add(node, weight, saved.tensors.with({{kDy, dy}, {kDw, out.gradient(node, 0)}}));
  }
  if (!out.wants(x)) return;
  data.epilogue.accumulate = out.gradient_of(x) != kNoTensor;
  out.add(node, data, sources.with({{kDx, data.epilogue.accumulate ? out.gradient_of(x) : out.claim(x)}}));
}

}  // namespace twinfuse::core
