#include "base/text.hpp"
#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

Shape ConvTranspose::shape(const ShapeQuery& query) const {
  const Shape& x = query.inputs[0];
  const Geometry& g = window;
  const std::int64_t h = (x[1] - 1) * g.stride_h - g.pad_top - g.pad_bottom +
                         std::int64_t{g.dilation_h} * (g.r - 1) + output_padding.h + 1;
  const std::int64_t w = (x[2] - 1) * g.stride_w - g.pad_left - g.pad_right +
                         std::int64_t{g.dilation_w} * (g.s - 1) + output_padding.w + 1;
  require(h > 0 && w > 0, subject(query.path), " has so much padding that nothing is left of its ", x[1], "x",
          x[2], " input.");
  return {x[0], h, w, g.c};
}

std::vector<ParameterInfo> ConvTranspose::parameters() const {
  std::vector<ParameterInfo> all = Conv{window, bias}.parameters();
  if (bias) all.back().shape = {window.c};
  return all;
}

void ConvTranspose::forward(ForwardWriter& out, NodeId node) const {
  Saved& saved = out.saved(node);
  saved.op = {OpKind::kDataGrad, place(window, out.shape(node), ""), out.settings().dtype,
              out.settings().tf32};
  saved.tensors = out.add(node, saved.op,
                          {{kDy, out.tensor(out.input(node))},
                           {kW, out.parameter(node, 0)},
                           {kDx, bias ? kNoTensor : out.place(node)}});
  if (bias)
    out.define(node, {node,
                      out.on(node, {.kind = OpKind::kBias}),
                      {{kX, saved.tensors[kDx]}, {kBeta, out.parameter(node, 1)}}});
}

// The gradient of the result stands where the convolution has its input.
void ConvTranspose::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const TensorId dy = out.gated(node, gradient);
  if (bias)
    out.add(node, out.on(node, {.kind = OpKind::kBiasGrad}), {{kDy, dy}, {kDBeta, out.gradient(node, 1)}});
  Op op = out.saved(node).op;
  const Binding tensors =
      out.saved(node).tensors.with({{kX, dy}, {kDw, out.gradient(node, 0)}, {kY, out.claim(x)}});
  op.kind = OpKind::kWeightGrad;
  out.add(node, op, tensors);
  op.kind = OpKind::kConvForward;
  if (out.wants(x)) out.deliver(node, x, out.add(node, op, tensors)[kY]);
}

}  // namespace twinfuse::core
