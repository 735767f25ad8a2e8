#include "passes/junctions.hpp"

#include <algorithm>

namespace twinfuse::layers {
namespace {

using core::Binding;
using core::Gate;
using core::Op;
using core::OpKind;
using core::Step;
using enum core::Port;

class Fuser {
 public:
  Fuser(Lowered& lowered, const std::function<bool(const Junction&)>& fuse)
      : lowered_(lowered), steps_(lowered.program.steps), fuse_(fuse) {}

  // A data gradient also gates its result for the member before, and takes that one's batch norm sums.
  void into_data_gradient(std::size_t at) {
    if (steps_[at].op.kind != OpKind::kDataGrad || steps_[at].op.gate != Gate::kNone) return;
    const std::vector<std::size_t> next = users(steps_[at].tensors[kDx], at);
    if (next.size() != 1 || lowered_.member_of_step[next[0]] == lowered_.member_of_step[at]) return;
    if (!could_run_after(next[0], at)) return;
    const Op reader = steps_[next[0]].op;
    if (reader.kind == OpKind::kReluGrad && (reader.gate == Gate::kBits || reader.bn_sums) &&
        reader.alpha1 == 1) {
      take_gate(at, next[0]);
    } else if (has_sums_to_give(reader) && (reader.gate == Gate::kBits || reader.gate == Gate::kRecompute)) {
      take_sums(at, next[0]);
    }
  }

  // A max pool applies the scale, bias and ReLU before it, so that their result is never written.
  void into_max_pool(std::size_t at) {
    const Step tail = steps_[at];
    if (tail.op.kind != OpKind::kTail || !tail.op.relu || tail.op.residual != core::Residual::kNone ||
        tail.op.has_mask() || tail.op.pivoted) {
      return;
    }
    const std::vector<std::size_t> next = users(tail.tensors[kY], at);
    if (next.size() != 1 || steps_[next[0]].op.kind != OpKind::kMaxPool) return;
    const Step pool = steps_[next[0]];
    Op fused = pool.op;
    fused.prologue = true;
    fused.half_scale = tail.op.half_scale;
    if (!fuse_({{tail.op, pool.op}, {fused}})) return;
    member_at(next[0]).joined = true;
    rewrite(at, fused, tail.tensors.with({{kY, pool.tensors[kY]}, {kArgmax, pool.tensors[kArgmax]}}));
    erase(next[0]);
  }

  // Likewise backward: the batch norm's gradient gathers from the pooled one.
  void from_max_pool(std::size_t at) {
    const Step pool = steps_[at];
    if (pool.op.kind != OpKind::kMaxPoolGrad) return;
    const std::vector<std::size_t> next = users(pool.tensors[kDx], at);
    if (next.size() != 1) return;
    const Step tail = steps_[next[0]];
    if (!has_sums_to_give(tail.op) || tail.op.gate != Gate::kRecompute || tail.op.fork) return;
    Op fused = tail.op;
    fused.pooled = true;
    fused.shape = pool.op.shape;
    if (!fuse_({{pool.op, tail.op}, {fused}})) return;
    member_at(at).joined = true;
    rewrite(next[0], fused, tail.tensors.with({{kDy, pool.tensors[kDy]}, {kArgmax, pool.tensors[kArgmax]}}));
    erase(at);
  }

 private:
  Member& member_at(std::size_t step) { return lowered_.members[lowered_.member_of_step[step]]; }

  static bool has_sums_to_give(const Op& op) {
    return op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain && !op.pooled;
  }

  // The steps after `after` that touch the tensor. None if the caller sees it too.
  std::vector<std::size_t> users(TensorId tensor, std::size_t after) const {
    std::vector<std::size_t> found;
    if (tensor == lowered_.y || tensor == lowered_.dx) return found;
    for (std::size_t i = after + 1; i < steps_.size(); ++i) {
      if (steps_[i].tensors.contains(tensor)) found.push_back(i);
    }
    return found;
  }

  // Whether no step in between writes what the later one reads.
  bool could_run_after(std::size_t later, std::size_t earlier) const {
    for (std::size_t i = earlier + 1; i < later; ++i) {
      for (const core::PortInfo& info : core::ports(steps_[i].op)) {
        if (info.writes() && steps_[later].tensors.contains(steps_[i].tensors[info.port])) return false;
      }
    }
    return true;
  }

  // Before an exchange, the gate comes with its sums.
  void take_gate(std::size_t at, std::size_t from) {
    const Step gate = steps_[from];
    Op fused = steps_[at].op;
    fused.gate = gate.op.gate;
    fused.bn_sums = gate.op.bn_sums;
    if (!fuse_({{steps_[at].op, gate.op}, {fused}})) return;
    member_at(from).dy_gated = true;
    const Binding conv = steps_[at].tensors;
    rewrite(at, fused, gate.tensors.with({{kW, conv[kW]}, {kDy, conv[kDy]}, {kDx, conv[kDx]}}));
    erase(from);
    rename(steps_[at].tensors[kDx], gate.tensors[kDx]);
    // A projection's batch norm reads the gated gradient too.
    for (const std::size_t user : users(gate.tensors[kDx], at)) {
      const Step& step = steps_[user];
      if (has_sums_to_give(step.op) && step.op.gate == Gate::kNone &&
          step.tensors[kDy] == gate.tensors[kDx] && could_run_after(user, at))
        return take_sums(at, user);
    }
  }

  // What is left of the batch norm's gradient is kBnApply.
  void take_sums(std::size_t at, std::size_t from) {
    const Step conv = steps_[at], tail = steps_[from];
    Op fused = conv.op;
    fused.bn_sums = true;
    if (fused.gate == Gate::kNone) fused.gate = tail.op.gate;
    const Op apply{OpKind::kBnApply, tail.op.shape, tail.op.dtype};
    if (!fuse_({{conv.op, tail.op}, {fused, apply}})) return;
    member_at(from).dy_gated = true;
    const TensorId mask = conv.op.has_mask() ? conv.tensors[kMask] : tail.tensors[kMask];
    const Binding made = rewrite(
        at, fused,
        tail.tensors.with(
            {{kW, conv.tensors[kW]}, {kDy, conv.tensors[kDy]}, {kDx, conv.tensors[kDx]}, {kMask, mask}}));
    rewrite(from, apply, made.with({{kDy, conv.tensors[kDx]}, {kDx, tail.tensors[kDx]}}));
    if (tail.op.fork) rename(conv.tensors[kDx], tail.tensors[kDz]);
  }

  Binding rewrite(std::size_t at, const Op& op, const Binding& tensors) {
    const Binding made = lowered_.program.add(op, tensors, steps_[at].layer);
    steps_[at] = steps_.back();
    steps_.pop_back();
    return made;
  }

  void erase(std::size_t at) {
    const auto offset = static_cast<std::ptrdiff_t>(at);
    steps_.erase(steps_.begin() + offset);
    lowered_.member_of_step.erase(lowered_.member_of_step.begin() + offset);
    if (at < lowered_.forward_steps) --lowered_.forward_steps;
  }

  void rename(TensorId from, TensorId to) {
    for (Step& step : steps_) step.tensors.replace(from, to);
    for (Member& member : lowered_.members) member.dy = member.dy == from ? to : member.dy;
  }

  Lowered& lowered_;
  std::vector<Step>& steps_;
  const std::function<bool(const Junction&)>& fuse_;
};

}  // namespace

void fuse_junctions(Lowered& lowered, const std::function<bool(const Junction&)>& fuse) {
  Fuser fuser(lowered, fuse);
  for (std::size_t at = 0; at < lowered.program.steps.size(); ++at) {
    fuser.into_data_gradient(at);
    fuser.into_max_pool(at);
    fuser.from_max_pool(at);
  }
}

}  // namespace twinfuse::layers
