#include "passes/rewriter.hpp"

#include <algorithm>
#include <numeric>

namespace twinfuse::layers {
namespace {

// Whether `one` writes a tensor that `other` touches, those that are `spared` aside.
bool writes_into(const core::Step& one, const core::Step& other,
                 std::initializer_list<TensorId> spared = {}) {
  return std::ranges::any_of(core::ports(one.op), [&](const core::PortInfo& info) {
    const TensorId tensor = one.tensors[info.port];
    return info.writes() && !info.transient && std::ranges::count(spared, tensor) == 0 &&
           other.tensors.contains(tensor);
  });
}

}  // namespace

Rewriter::Rewriter(Lowered& lowered)
    : lowered_(lowered),
      synchronized_(std::ranges::any_of(lowered.program.steps, &core::Op::is_exchange, &core::Step::op)),
      erased_(lowered.program.steps.size()),
      steps_of_(lowered.program.tensor_bytes.size()) {
  for (std::size_t i = 0; i < size(); ++i) {
    for (const TensorId tensor : (*this)[i].tensors) {
      if (tensor != kNoTensor && (steps_of_[tensor].empty() || steps_of_[tensor].back() != i))
        steps_of_[tensor].push_back(i);
    }
  }
  for (auto& [node, crossing] : lowered.crossings)
    crossing_[crossing.value.tensor] = crossing_[crossing.gradient.tensor] = &crossing;
}

Crossing* Rewriter::relu_with_gradient(TensorId tensor) const {
  const auto found = crossing_.find(tensor);
  return found != crossing_.end() && found->second->relu ? found->second : nullptr;
}

std::vector<std::size_t> Rewriter::touching(TensorId tensor) const {
  std::vector<std::size_t> found;
  std::ranges::copy_if(steps_of_[tensor], std::back_inserter(found),
                       [&](std::size_t i) { return !erased_[i] && (*this)[i].tensors.contains(tensor); });
  return found;
}

void Rewriter::inherit_steps(TensorId from, TensorId to) {
  std::vector<std::size_t> both;
  std::ranges::set_union(steps_of_[from], steps_of_[to], std::back_inserter(both));
  steps_of_[to] = std::move(both);
}

void Rewriter::merge(TensorId from, TensorId to) {
  for (const std::size_t i : steps_of_[from])
    std::ranges::replace(lowered_.program.steps[i].tensors, from, to);
  inherit_steps(from, to);
  merged_.emplace_back(from, to);
}

void Rewriter::note_alias(TensorId from, const Held& to) {
  inherit_steps(from, to.tensor);
  aliases_[from] = to;
  if (is_crossing(from)) crossing_.emplace(to.tensor, crossing_.at(from));
}

std::vector<std::size_t> Rewriter::users(TensorId tensor, std::size_t after) const {
  if (is_external(tensor)) return {};
  std::vector<std::size_t> found = touching(tensor);
  std::erase_if(found, [&](std::size_t i) { return i <= after; });
  return found;
}

bool Rewriter::could_run_after(std::size_t later, std::size_t earlier) const {
  return std::ranges::all_of((*this)[later].tensors, [&](TensorId tensor) {
    return tensor == kNoTensor || is_unchanged(tensor, earlier, later);
  });
}

bool Rewriter::is_unchanged(TensorId tensor, std::size_t earlier, std::size_t later) const {
  for (std::size_t i = earlier + 1; i < later; ++i) {
    const core::Step& step = (*this)[i];
    if (erased_[i] || !step.tensors.contains(tensor)) continue;
    for (const core::PortInfo& info : core::ports(step.op)) {
      if (info.writes() && step.tensors[info.port] == tensor) return false;
    }
  }
  return true;
}

bool Rewriter::can_pass(std::size_t moved, std::size_t earlier, std::size_t later,
                        std::initializer_list<TensorId> inputs) const {
  constexpr std::size_t kFarthest = 16;  // A step that moves further holds its tensors for too long.
  const Rewriter& steps = *this;
  if (later <= earlier || later - earlier > kFarthest ||
      (earlier < lowered_.forward_steps) != (later < lowered_.forward_steps) ||
      writes_into(steps[later], steps[earlier]) || writes_into(steps[earlier], steps[later], inputs))
    return false;
  for (std::size_t i = earlier + 1; i < later; ++i) {
    if (!erased_[i] && (steps[i].op.is_exchange() || writes_into(steps[i], steps[moved]) ||
                        writes_into(steps[moved], steps[i])))
      return false;
  }
  return true;
}

bool Rewriter::can_move_up(std::size_t later, std::size_t earlier,
                           std::initializer_list<TensorId> inputs) const {
  return can_pass(later, earlier, later, inputs);
}

bool Rewriter::can_move_down(std::size_t earlier, std::size_t later,
                             std::initializer_list<TensorId> inputs) const {
  return can_pass(earlier, earlier, later, inputs);
}

bool Rewriter::may_run_unasked(const core::Step& step) const {
  return !is_external(step.tensors[core::Port::kX]) && !is_external(step.tensors[core::Port::kDx]) &&
         !(synchronized_ && step.op.epilogue.accumulate);
}

core::Binding Rewriter::rewrite(std::size_t step, const core::Op& op, const core::Binding& tensors) {
  std::vector<core::Step>& steps = lowered_.program.steps;
  const core::Binding made = lowered_.program.add(op, tensors, steps[step].layer);
  steps.back().member_layers = steps[step].member_layers;
  steps[step] = steps.back();
  steps.pop_back();
  return made;
}

core::Binding Rewriter::insert(std::size_t step, const core::Op& op, const core::Binding& tensors) {
  std::vector<core::Step>& steps = lowered_.program.steps;
  const core::Binding made = lowered_.program.add(op, tensors, steps[step].layer);
  inserted_[step].push_back(std::move(steps.back()));
  steps.pop_back();
  return made;
}

void Rewriter::finish() {
  std::vector<TensorId> target(lowered_.program.tensor_bytes.size());
  std::iota(target.begin(), target.end(), 0);
  for (auto each = merged_.rbegin(); each != merged_.rend(); ++each)
    target[each->first] = target[each->second];
  const auto rename = [&](TensorId& tensor) { tensor = tensor == kNoTensor ? tensor : target[tensor]; };
  const auto follow = [&](TensorId& tensor, core::Slice& slice) {
    for (rename(tensor); aliases_.contains(tensor); tensor = aliases_.at(tensor).tensor)
      slice = nested(slice, aliases_.at(tensor).slice);
  };
  for (auto& [node, crossing] : lowered_.crossings) {
    for (Held* held : {&crossing.value, &crossing.gradient}) follow(held->tensor, held->slice);
  }
  for (Decider& decider : lowered_.deciders) {
    for (const core::Port port : {core::Port::kX, core::Port::kY})
      follow(decider.tensors[port], *slice_at(decider.op.slices, port));
  }

  std::vector<core::Step> steps;
  std::vector<std::size_t> members;
  std::size_t forward_steps = 0;
  for (std::size_t i = 0; i < size(); ++i) {
    if (const auto before = inserted_.find(i); before != inserted_.end())
      steps.insert(steps.end(), before->second.begin(), before->second.end());
    if (!erased_[i]) steps.push_back((*this)[i]);
    members.resize(steps.size(), member_of(i));
    if (i < lowered_.forward_steps) forward_steps = steps.size();
  }
  for (core::Step& step : steps) std::ranges::for_each(step.tensors, rename);
  lowered_.program.steps = std::move(steps);
  lowered_.member_of_step = std::move(members);
  lowered_.forward_steps = forward_steps;
}

void apply_rule(Lowered& lowered, void (*rule)(Rewriter&, std::size_t, const Accept&), const Accept& accept) {
  Rewriter steps(lowered);
  for (std::size_t at = 0; at < steps.size(); ++at) {
    if (!steps.is_erased(at)) rule(steps, at, accept);
  }
  steps.finish();
}

}  // namespace twinfuse::layers
