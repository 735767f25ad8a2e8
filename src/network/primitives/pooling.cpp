// Pooling, upsampling and padding: one op in each direction, on each channel alone.
#include <algorithm>

#include "base/text.hpp"
#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

// The padding after an axis with which a last, partial window counts, if it starts before the padding.
int padding_for_ceiling(std::int64_t size, std::int64_t window, int stride, int before, int after) {
  const std::int64_t room = size + before + after - window + stride - 1, start = room / stride * stride;
  return room < 0 || start >= size + before
             ? after
             : static_cast<int>(std::max<std::int64_t>(start + window - size - before, after));
}

Geometry place_pool(Geometry g, bool ceil_mode, const Shape& input, const std::string& path = {}) {
  g.k = input[3];
  if (ceil_mode) {
    g.pad_bottom =
        padding_for_ceiling(input[1], g.dilation_h * (g.r - 1) + 1, g.stride_h, g.pad_top, g.pad_bottom);
    g.pad_right =
        padding_for_ceiling(input[2], g.dilation_w * (g.s - 1) + 1, g.stride_w, g.pad_left, g.pad_right);
  }
  return place(g, input, path);
}

const Saved& write_pool(ForwardWriter& out, NodeId node, const Op& op) {
  return out.saved(node) = {op,
                            out.add(node, op, {{kX, out.tensor(out.input(node))}, {kY, out.place(node)}})};
}

void write_resampling(ForwardWriter& out, NodeId node, const Geometry& shape, Resampling method,
                      double alpha = 1) {
  write_pool(out, node,
             {.kind = OpKind::kResample,
              .shape = shape,
              .dtype = out.settings().dtype,
              .resampling = method,
              .epilogue = {.alpha = alpha}});
}

void write_pool_gradient(BackwardWriter& out, NodeId node, OpKind kind, TensorId dy) {
  const NodeId x = out.input(node);
  Op op = out.saved(node).op;
  op.kind = kind;
  out.deliver(node, x,
              out.add(node, op, out.saved(node).tensors.with({{kDy, dy}, {kDx, out.claim(x)}}))[kDx]);
}

}  // namespace

Shape PoolMax::shape(const ShapeQuery& query) const {
  const Geometry g = place_pool(window, ceil_mode, query.inputs[0], query.path);
  require((g.h >= g.dilation_h || g.pad_top == 0) && (g.w >= g.dilation_w || g.pad_left == 0),
          subject(query.path), " has a dilation that can step over all of its ", g.h, "x", g.w,
          " input. Use no padding or a larger image.");
  return g.output().input_shape();
}

std::vector<ParameterInfo> PoolMax::parameters() const { return {}; }

void PoolMax::forward(ForwardWriter& out, NodeId node) const {
  const Op op{OpKind::kMaxPool, place_pool(window, ceil_mode, out.shape(out.input(node))),
              out.settings().dtype};
  out.saved(node).decider = Decider{op, write_pool(out, node, op).tensors};
}

void PoolMax::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kMaxPoolGrad, gradient.dy);
}

Shape PoolMean::shape(const ShapeQuery& query) const {
  return place_pool(window, ceil_mode, query.inputs[0], query.path).output().input_shape();
}

std::vector<ParameterInfo> PoolMean::parameters() const { return {}; }

void PoolMean::forward(ForwardWriter& out, NodeId node) const {
  const Geometry g = place_pool(window, ceil_mode, out.shape(out.input(node)));
  if (divisor > 0) return write_resampling(out, node, g, Resampling::kSum, 1.0 / divisor);
  // Resampling::kMean counts no more padding after an axis than there is before it.
  if (counts_padding && window.pads_unequally())
    return write_resampling(out, node, g, Resampling::kSum, 1.0 / (g.r * g.s));
  write_resampling(out, node, g, counts_padding ? Resampling::kMean : Resampling::kMeanInside);
}

void PoolMean::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kResampleGrad, gradient.dy);
}

Shape PoolGlobal::shape(const ShapeQuery& query) const {
  return {query.inputs[0][0], 1, 1, query.inputs[0][3]};
}

std::vector<ParameterInfo> PoolGlobal::parameters() const { return {}; }

void PoolGlobal::forward(ForwardWriter& out, NodeId node) const {
  write_pool(out, node, out.on(out.input(node), {.kind = OpKind::kAvgPool}));
}

void PoolGlobal::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kAvgPoolGrad, gradient.dy);
}

Shape Upsample::shape(const ShapeQuery& query) const {
  const Shape& x = query.inputs[0];
  if (query.like != nullptr) return {x[0], (*query.like)[1], (*query.like)[2], x[3]};
  return {x[0], size.h > 0 ? size.h : x[1] * scale.h, size.w > 0 ? size.w : x[2] * scale.w, x[3]};
}

std::vector<ParameterInfo> Upsample::parameters() const { return {}; }

void Upsample::forward(ForwardWriter& out, NodeId node) const {
  Geometry g = out.on(out.input(node), {}).shape;
  g.k = g.c;
  g.pad_bottom = static_cast<int>(out.shape(node)[1] - g.h);
  g.pad_right = static_cast<int>(out.shape(node)[2] - g.w);
  write_resampling(out, node, g, method);
}

void Upsample::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kResampleGrad, gradient.dy);
}

Shape PadZeros::shape(const ShapeQuery& query) const {
  return place_pool(window, false, query.inputs[0], query.path).output().input_shape();
}

std::vector<ParameterInfo> PadZeros::parameters() const { return {}; }

void PadZeros::forward(ForwardWriter& out, NodeId node) const {
  write_resampling(out, node, place_pool(window, false, out.shape(out.input(node))), Resampling::kSum);
}

void PadZeros::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  write_pool_gradient(out, node, OpKind::kResampleGrad, gradient.dy);
}

}  // namespace twinfuse::core
