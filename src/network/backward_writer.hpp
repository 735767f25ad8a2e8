// Reverse-mode differentiation. A value's gradient is one tensor: its first reader's rule writes it, and the
// others add to it. An activation's gate and a factor are handed on unapplied, so that the op before can take
// them in.
#pragma once

#include "network/writer.hpp"

namespace twinfuse::core {

// The gradient of a node's result.
struct Gradient {
  TensorId dy = kNoTensor;
  ActivationStage gate = {};  // It has yet to pass this one.
  Binding decisions = {};     // The gate's mask and u; or y, if the mask has yet to be taken.
  // These are for a batch norm alone.
  NodeId fork = kNoNode;          // A value that gets the gated gradient too.
  Factor factor = Factor::kNone;  // It multiplies what has passed the gate.
  TensorId factors = kNoTensor;
};

class BackwardWriter : public Writer {
 public:
  explicit BackwardWriter(Draft& draft);

  // Runs the rules of a block's nodes, once later blocks have given their parts of the gradients.
  void write(const Block& block);

  // Where the gradient is so far. kNoTensor before its first part.
  TensorId gradient_of(NodeId value) const { return values_[value].gradient.dy; }
  // Where the caller now has to write its part of the gradient. kNoTensor if that is not wanted, or has
  // begun, and an op is to write a new tensor.
  TensorId claim(NodeId value);
  // Makes `part` count in the gradient, if that is wanted. Any op that this takes is named after `node`.
  void deliver(NodeId node, NodeId value, TensorId part);
  // Gives a value that one node reads its whole gradient.
  void hand_on(NodeId value, const Gradient& gradient) { values_[value].gradient = gradient; }

  // The gate's mask, if it has one.
  TensorId mask(NodeId node, const Gradient& gradient) const;
  // dy after its gate. If that takes an op, the result goes straight to the gradient of `into`.
  TensorId gated(NodeId node, const Gradient& gradient, NodeId into = kNoNode);
  // dy * factors, likewise.
  TensorId multiplied(NodeId node, TensorId dy, Factor factor, TensorId factors, NodeId into = kNoNode);
  // alpha * dy, likewise.
  TensorId scaled(NodeId node, TensorId dy, double alpha, NodeId into = kNoNode);

 private:
  struct Value {
    Gradient gradient = {};
    int readers_left = 0;
    bool has_late_reader = false;
  };

  bool should_wait(NodeId node);

  std::vector<Value> values_;
};

}  // namespace twinfuse::core
