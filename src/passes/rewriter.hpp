// Changes a program's steps. Each change takes constant time, and steps keep their numbers until finish().
#pragma once

#include "passes/fusions.hpp"

namespace twinfuse::layers {

// Of a slice of a tensor that is itself a slice. Either may be dense.
inline core::Slice nested(const core::Slice& inner, const core::Slice& outer) {
  return outer.pitch == 0 ? inner : core::Slice{outer.first + inner.first, outer.pitch};
}

class Rewriter {
 public:
  explicit Rewriter(Lowered& lowered);

  std::size_t size() const { return erased_.size(); }
  bool is_erased(std::size_t step) const { return erased_[step]; }
  const core::Step& operator[](std::size_t step) const { return lowered_.program.steps[step]; }
  std::size_t member_of(std::size_t step) const { return lowered_.member_of_step[step]; }
  Member& member_at(std::size_t step) { return lowered_.members[member_of(step)]; }

  bool is_external(TensorId tensor) const { return lowered_.external.contains(tensor); }
  // Null unless the tensor is the gradient of a ReLU's result that leaves its block.
  Crossing* relu_with_gradient(TensorId tensor) const;
  // Whether the tensor holds a value that enters or leaves a block, or its gradient.
  bool is_crossing(TensorId tensor) const { return crossing_.contains(tensor); }

  // All steps that touch the tensor, in order.
  std::vector<std::size_t> touching(TensorId tensor) const;
  // The steps after `after` that touch the tensor. None if the caller sees it too.
  std::vector<std::size_t> users(TensorId tensor, std::size_t after) const;
  // Whether no step in between writes what the later one reads.
  bool could_run_after(std::size_t later, std::size_t earlier) const;

  // Whether no step between the two writes the tensor.
  bool is_unchanged(TensorId tensor, std::size_t earlier, std::size_t later) const;

  // Whether the later step can join the earlier one in a group, or the other way round. The earlier one may
  // write the later one's `inputs`.
  bool can_move_up(std::size_t later, std::size_t earlier, std::initializer_list<TensorId> inputs) const;
  bool can_move_down(std::size_t earlier, std::size_t later, std::initializer_list<TensorId> inputs) const;
  // A backward call skips the steps that its gradients do not need, but a group runs whole. That must not
  // make it read an x that the caller has left out, or reach an exchange that other ranks skip.
  bool may_run_unasked(const core::Step& step) const;

  // As Program::add, in the place of a step, and under its name.
  core::Binding rewrite(std::size_t step, const core::Op& op, const core::Binding& tensors);
  // Likewise in front of a step. It takes no number, and shows only after finish().
  core::Binding insert(std::size_t step, const core::Op& op, const core::Binding& tensors);
  void rename(std::size_t step, const std::string& layer) { lowered_.program.steps[step].layer = layer; }
  void replace(std::size_t step, core::Step group) { lowered_.program.steps[step] = std::move(group); }
  void erase(std::size_t step) { erased_[step] = true; }
  // `from` becomes `to` in all steps.
  void merge(TensorId from, TensorId to);
  // `from` has become a slice of another tensor. The caller has rewritten all steps that used it.
  void note_alias(TensorId from, const Held& to);

  void finish();

 private:
  bool can_pass(std::size_t moved, std::size_t earlier, std::size_t later,
                std::initializer_list<TensorId> inputs) const;
  void inherit_steps(TensorId from, TensorId to);

  Lowered& lowered_;
  bool synchronized_;
  std::vector<bool> erased_;
  std::map<std::size_t, std::vector<core::Step>> inserted_;
  std::vector<std::vector<std::size_t>> steps_of_;  // For each tensor, as the program came.
  std::vector<std::pair<TensorId, TensorId>> merged_;
  std::map<TensorId, Held> aliases_;
  std::map<TensorId, Crossing*> crossing_;
};

// Tries the rule at each step. A Rewriter knows only which steps touched a tensor when it was made, so each
// rule gets a new one.
void apply_rule(Lowered& lowered, void (*rule)(Rewriter&, std::size_t, const Accept&), const Accept& accept);

}  // namespace twinfuse::layers
