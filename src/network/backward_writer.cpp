#include "network/backward_writer.hpp"

#include <algorithm>

namespace twinfuse::core {

BackwardWriter::BackwardWriter(Draft& draft) : Writer(draft), values_(draft.shapes.size()) {
  for (NodeId node = 0; node <= network().last(); ++node) values_[node].readers_left = topology().uses(node);
  for (const Output& output : network().outputs()) values_[output.node] = {{new_tensor_like(output.node)}};
}

// Of several data gradients into one tensor, one that adds should be a plain matrix product, as that is what
// fuses well. So the first such convolution waits for the value's other readers.
bool BackwardWriter::should_wait(NodeId node) {
  if (network().as<Conv>(node) == nullptr || !saved(node).op.shape.is_pointwise()) return false;
  Value& source = values_[input(node)];
  return source.readers_left > 1 && !std::exchange(source.has_late_reader, true);
}

// Depth first, so that an op reads what the one before it wrote while that is in the cache.
void BackwardWriter::write(const Block& block) {
  std::vector<NodeId> ready, waiting;
  for (NodeId node = block.first; node < block.end; ++node) {
    if (values_[node].readers_left == 0) ready.push_back(node);
  }
  while (!ready.empty() || !waiting.empty()) {
    std::vector<NodeId>& from = ready.empty() ? waiting : ready;
    const NodeId id = from.back();
    from.pop_back();
    if (should_wait(id)) {
      waiting.push_back(id);
      continue;
    }
    const Node& node = network().nodes()[id];
    const Gradient gradient = values_[id].gradient;
    if (wants(id)) std::visit([&](const auto& each) { each.backward(*this, id, gradient); }, node.primitive);
    std::vector<NodeId> inputs = node.inputs;
    // The operand that took in the other goes first: its rule may still owe that one its gradient.
    if (network().as<Add>(id) != nullptr)
      inputs = {topology().operands(id).second, topology().operands(id).first};
    for (const NodeId value : inputs) {
      if (--values_[value].readers_left == 0 && value >= block.first) ready.push_back(value);
    }
  }
}

TensorId BackwardWriter::claim(NodeId value) {
  if (!wants(value) || gradient_of(value) != kNoTensor) return kNoTensor;
  return values_[value].gradient.dy = new_tensor_like(value);
}

void BackwardWriter::deliver(NodeId node, NodeId value, TensorId part) {
  if (!wants(value) || part == gradient_of(value)) return;
  if (gradient_of(value) != kNoTensor) {
    add(node, on(value, {.kind = OpKind::kAdd}), {{Port::kX, part}, {Port::kY, gradient_of(value)}});
  } else if (topology().sole_user(value) != kNoNode) {
    hand_on(value, {part});  // Nothing will add to it, so it may be shared.
  } else {
    add(node, on(value, {.kind = OpKind::kActivationGrad}), {{Port::kDy, part}, {Port::kDx, claim(value)}});
  }
}

TensorId BackwardWriter::mask(NodeId node, const Gradient& gradient) const {
  const Binding& decisions = gradient.decisions;
  if (gradient.gate.gate != Gate::kBits || decisions[Port::kMask] != kNoTensor) return decisions[Port::kMask];
  return add(node,
             on(node, {.kind = OpKind::kActivationMask, .epilogue = {.activation = gated_relu(Gate::kBits)}}),
             decisions)[Port::kMask];
}

TensorId BackwardWriter::gated(NodeId node, const Gradient& gradient, NodeId into) {
  if (!gradient.gate.present()) return gradient.dy;
  const Binding tensors{{Port::kDy, gradient.dy},
                        {Port::kMask, mask(node, gradient)},
                        {Port::kU, gradient.decisions[Port::kU]},
                        {Port::kDx, claim(into)}};
  return add(node, on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.activation = gradient.gate}}),
             tensors)[Port::kDx];
}

TensorId BackwardWriter::multiplied(NodeId node, TensorId dy, Factor factor, TensorId factors, NodeId into) {
  if (factor == Factor::kNone) return dy;
  return add(node, on(node, {.kind = OpKind::kActivationGrad, .epilogue = {.factor = factor}}),
             {{Port::kDy, dy}, {Port::kFactor, factors}, {Port::kDx, claim(into)}})[Port::kDx];
}

TensorId BackwardWriter::scaled(NodeId node, TensorId dy, double alpha, NodeId into) {
  if (alpha == 1) return dy;
  return add(node, on(node, {.kind = OpKind::kCopy, .epilogue = {.alpha = alpha}}),
             {{Port::kX, dy}, {Port::kY, claim(into)}})[Port::kY];
}

}  // namespace twinfuse::core
