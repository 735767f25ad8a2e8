// The primitives that only move channels. Each is written as copies, which a fusion rule may do away with.
#include "base/text.hpp"
#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"
#include "network/shapes.hpp"

namespace twinfuse::core {

using enum Port;

namespace {

Slice slice_of(const Shape& whole, std::int64_t first) {
  return {static_cast<std::int32_t>(first), static_cast<std::int32_t>(whole[3])};
}

Op shuffle_op(const Writer& out, NodeId node, std::int64_t groups) {
  Op op = out.on(node, {.kind = OpKind::kShuffle});
  op.shape.groups = groups;
  return op;
}

}  // namespace

Shape Concat::shape(const ShapeQuery& query) const {
  Shape whole = query.inputs[0];
  for (const Shape& part : query.inputs.subspan(1)) {
    require(part[1] == whole[1] && part[2] == whole[2], subject(query.path), " concatenates ",
            shape_text(query.inputs[0]), " and ", shape_text(part),
            ", which differ in more than their channels.");
    whole[3] += part[3];
  }
  return whole;
}

std::vector<ParameterInfo> Concat::parameters() const { return {}; }

void Concat::forward(ForwardWriter& out, NodeId node) const {
  std::int64_t first = 0;
  for (const NodeId part : out.network().nodes()[node].inputs) {
    const Op copy = out.on(part, {.kind = OpKind::kCopy, .slices = {.y = slice_of(out.shape(node), first)}});
    out.add(node, copy, {{kX, out.tensor(part)}, {kY, out.place(node)}});
    first += out.shape(part)[3];
  }
}

void Concat::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  std::int64_t first = 0;
  for (const NodeId part : out.network().nodes()[node].inputs) {
    const Slice slice = slice_of(out.shape(node), std::exchange(first, first + out.shape(part)[3]));
    if (!out.wants(part)) continue;
    const OpKind kind = out.claim(part) != kNoTensor ? OpKind::kCopy : OpKind::kAdd;
    out.add(node, out.on(part, {.kind = kind, .slices = {.x = slice}}),
            {{kX, gradient.dy}, {kY, out.gradient_of(part)}});
  }
}

Shape SliceChannels::shape(const ShapeQuery& query) const {
  const Shape& x = query.inputs[0];
  return {x[0], x[1], x[2], count};
}

std::vector<ParameterInfo> SliceChannels::parameters() const { return {}; }

void SliceChannels::forward(ForwardWriter& out, NodeId node) const {
  const NodeId x = out.input(node);
  out.add(node, out.on(node, {.kind = OpKind::kCopy, .slices = {.x = slice_of(out.shape(x), first)}}),
          {{kX, out.tensor(x)}, {kY, out.place(node)}});
}

void SliceChannels::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const bool alone = out.topology().is_split(x);  // In writing these channels.
  if (const TensorId fresh = out.claim(x); fresh != kNoTensor && !alone)
    out.add(node, out.on(x, {.kind = OpKind::kFill, .epilogue = {.alpha = 0}}), {{kY, fresh}});
  out.add(node,
          out.on(node, {.kind = alone ? OpKind::kCopy : OpKind::kAdd,
                        .slices = {.y = slice_of(out.shape(x), first)}}),
          {{kX, gradient.dy}, {kY, out.gradient_of(x)}});
}

Shape ShuffleChannels::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> ShuffleChannels::parameters() const { return {}; }

void ShuffleChannels::forward(ForwardWriter& out, NodeId node) const {
  out.add(node, shuffle_op(out, node, groups), {{kX, out.tensor(out.input(node))}, {kY, out.place(node)}});
}

void ShuffleChannels::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  const NodeId x = out.input(node);
  const Op back = shuffle_op(out, node, out.shape(node)[3] / groups);
  out.deliver(node, x, out.add(node, back, {{kX, gradient.dy}, {kY, out.claim(x)}})[kY]);
}

Shape Identity::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> Identity::parameters() const { return {}; }

void Identity::forward(ForwardWriter& out, NodeId node) const {
  out.close(node, out.copy(node, out.input(node)));
}

void Identity::backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const {
  out.deliver(node, out.input(node), gradient.dy);
}

}  // namespace twinfuse::core
