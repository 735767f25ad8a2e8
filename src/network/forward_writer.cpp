#include "network/forward_writer.hpp"

namespace twinfuse::core {

void ForwardWriter::write(const Block& block) {
  for (NodeId node = block.first; node < block.end; ++node)
    std::visit([&](const auto& each) { each.forward(*this, node); }, network().nodes()[node].primitive);
  for (const OpenOp& each : std::exchange(at_end_, {})) add(each.node, each.op, each.tensors);
}

TensorId ForwardWriter::place(NodeId value) {
  if (places_[value] == kNoTensor) places_[value] = new_tensor_like(value);
  return places_[value];
}

TensorId ForwardWriter::tensor(NodeId value) {
  if (open(value) != nullptr) close(value, take(value));
  return place(value);
}

void ForwardWriter::define(NodeId value, const OpenOp& op) {
  if (topology().sole_user(value) == kNoNode) {
    close(value, op);
  } else {
    open_.emplace(value, op);
  }
}

const OpenOp* ForwardWriter::open(NodeId value) const {
  const auto found = open_.find(value);
  return found == open_.end() ? nullptr : &found->second;
}

OpenOp ForwardWriter::take(NodeId value) {
  const OpenOp op = open_.at(value);
  open_.erase(value);
  return op;
}

Binding ForwardWriter::close(NodeId value, const OpenOp& op) {
  return add(op.node, op.op, op.tensors.with({{Port::kY, place(value)}}));
}

OpenOp ForwardWriter::copy(NodeId node, NodeId value) {
  return {node, on(value, {.kind = OpKind::kCopy}), {{Port::kX, tensor(value)}}};
}

}  // namespace twinfuse::core
