// Going forward, the op that makes a value stays open while only one node reads that value. That node may add
// a stage to it, such as a residual or an activation, in place of an op of its own.
#pragma once

#include <map>

#include "network/writer.hpp"

namespace twinfuse::core {

// An op that is not written yet.
struct OpenOp {
  NodeId node;  // Reports name the op after it.
  Op op;
  Binding tensors;        // Without y.
  NodeId norm = kNoNode;  // The batch norm that it applies.

  // Whether a factor or a residual can still follow its activation.
  bool can_activate_first() const {
    return op.kind == OpKind::kTail && op.gate() == Gate::kNone && op.epilogue.residual == Residual::kNone &&
           (op.epilogue.activates_first || op.factor() == Factor::kNone);
  }
};

class ForwardWriter : public Writer {
 public:
  explicit ForwardWriter(Draft& draft) : Writer(draft), places_(draft.shapes.size(), kNoTensor) {}

  // Runs the rules of a block's nodes.
  void write(const Block& block);

  // Where the value is, or is going to be.
  TensorId place(NodeId value);
  // The same, once the value's op is written.
  TensorId tensor(NodeId value);

  // Makes `op` the one that gives the value.
  void define(NodeId value, const OpenOp& op);
  // Null once the value's op is written.
  const OpenOp* open(NodeId value) const;
  // The caller now has to write the op, or to define another value by it.
  OpenOp take(NodeId value);
  // Writes an op that was taken. Returns its tensors.
  Binding close(NodeId value, const OpenOp& op);
  // For stages that find no op to join: one that so far only copies the value.
  OpenOp copy(NodeId node, NodeId value);
  // For an op that has to follow one that may still be open.
  void add_at_end_of_block(const OpenOp& op) { at_end_.push_back(op); }

  // The centred moments that were taken so far, by the values whose channels they are of.
  std::map<std::vector<NodeId>, Binding>& moments() { return moments_; }

 private:
  std::vector<TensorId> places_;
  std::map<NodeId, OpenOp> open_;
  std::vector<OpenOp> at_end_;
  std::map<std::vector<NodeId>, Binding> moments_;
};

}  // namespace twinfuse::core
