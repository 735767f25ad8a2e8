#include "passes/copies.hpp"

#include <tuple>

#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

// Whether the step uses any of these channels of the tensor. A dense slice stands for all.
bool touches(const core::Step& step, TensorId tensor, const core::Slice& slice, std::int64_t channels,
             bool only_writes) {
  return std::ranges::any_of(core::ports(step.op), [&](const core::PortInfo& info) {
    const bool overlaps = slice.pitch == 0 || (info.slice.first < slice.first + channels &&
                                               slice.first < info.slice.first + info.shape.back());
    return step.tensors[info.port] == tensor && overlaps && (info.writes() || !only_writes);
  });
}

// One copy into a slice, or out of one.
class SliceCopy {
 public:
  SliceCopy(Rewriter& steps, std::size_t at)
      : steps_(steps),
        at_(at),
        copy_(steps[at]),
        inward_(copy_.op.slices.y.pitch != 0),
        narrow_(copy_.tensors[inward_ ? core::Port::kX : core::Port::kY]),
        wide_{copy_.tensors[inward_ ? core::Port::kY : core::Port::kX],
              inward_ ? copy_.op.slices.y : copy_.op.slices.x} {}

  static bool fits(const core::Op& op) {
    const bool one_slice = (op.slices.x.pitch == 0) != (op.slices.y.pitch == 0);
    return op.kind == core::OpKind::kCopy && op.epilogue == core::Epilogue{} && one_slice &&
           op.slices.is_aligned() && op.shape.c % 8 == 0;
  }

  void offer(bool across_members, const Accept& accept) {
    if (steps_.is_external(narrow_) || !can_share()) return;
    Fusion fusion{inward_ ? "written in place" : "read in place",
                  copy_.layer,
                  steps_.member_of(at_),
                  steps_.is_crossing(narrow_),
                  {copy_.op},
                  {}};
    std::vector<std::pair<std::size_t, core::Step>> rewritten;
    for (const std::size_t i : steps_.touching(narrow_)) {
      if (i == at_) continue;
      core::Step step = steps_[i];
      fusion.apart.push_back(step.op);
      fusion.crosses |= steps_.member_of(i) != fusion.member;
      for (const core::PortInfo& info : core::ports(step.op)) {
        if (step.tensors[info.port] != narrow_) continue;
        core::Slice* const slice = core::slice_at(step.op.slices, info.port);
        if (slice == nullptr) return;
        *slice = nested(*slice, wide_.slice);
        step.tensors[info.port] = wide_.tensor;
      }
      fusion.fused.push_back(step.op);
      rewritten.emplace_back(i, std::move(step));
    }
    if ((fusion.crosses && !across_members) || !accept(fusion)) return;
    for (const auto& [i, step] : rewritten) steps_.rewrite(i, step.op, step.tensors);
    steps_.erase(at_);
    steps_.note_alias(narrow_, wide_);
  }

 private:
  // Whether a step after the copy, or before it, uses the tensor so. Of the wide one, only the slice's
  // channels count.
  bool is_used(TensorId tensor, bool after, bool only_writes) const {
    return std::ranges::any_of(steps_.touching(tensor), [&](std::size_t i) {
      return i != at_ && (i > at_) == after &&
             touches(steps_[i], tensor, tensor == narrow_ ? core::Slice{} : wide_.slice, copy_.op.shape.c,
                     only_writes);
    });
  }

  // The copy's result has no life before it, and after it neither tensor changes while the other is in use.
  bool can_share() const {
    const TensorId wide = wide_.tensor;
    if (is_used(inward_ ? wide : narrow_, false, false)) return false;
    if (is_used(wide, true, true) && is_used(narrow_, true, false)) return false;
    return !is_used(narrow_, true, true) || !(steps_.is_external(wide) || is_used(wide, true, false));
  }

  Rewriter& steps_;
  std::size_t at_;
  core::Step copy_;
  bool inward_;
  TensorId narrow_;
  Held wide_;
};

// Of one value for each channel, those of a slice.
TensorId insert_share(Rewriter& steps, std::size_t at, const core::Op& copy, TensorId all) {
  return steps.insert(at, copy, {{core::Port::kX, all}})[core::Port::kY];
}

// A tail whose result is only split runs once for each part. A part that goes on into a concatenation is then
// written in place, and not saved twice.
void tail_for_each_part(Rewriter& steps, std::size_t at, const Accept& accept) {
  using enum core::Port;
  const core::Step tail = steps[at];
  const TensorId whole = tail.tensors[kY];
  if (tail.op.kind != core::OpKind::kTail || tail.op.half_scale || tail.op.gate() != core::Gate::kNone ||
      tail.op.epilogue != core::Epilogue{.activation = tail.op.activation()} || steps.is_crossing(whole))
    return;
  const auto joins = [&](std::size_t i) {
    return SliceCopy::fits(steps[i].op) && steps[i].op.slices.y.pitch != 0;
  };
  Fusion fusion{"applied to each part", tail.layer, steps.member_of(at), false, {tail.op}, {}};
  std::vector<std::tuple<std::size_t, core::Op, core::Op>> parts;
  for (const std::size_t user : steps.users(whole, at)) {
    const core::Step& copy = steps[user];
    if (!SliceCopy::fits(copy.op) || joins(user)) return;
    core::Op part = tail.op;
    part.shape = copy.op.shape;
    part.slices = copy.op.slices;
    const core::Op share{.kind = core::OpKind::kCopy,
                         .shape = {.c = part.shape.c},
                         .dtype = part.stat_dtype(),
                         .slices = part.slices};
    parts.emplace_back(user, part, share);
    fusion.fused.insert(fusion.fused.end(), {share, share, part});
    if (std::ranges::any_of(steps.users(copy.tensors[kY], user), joins)) fusion.apart.push_back(copy.op);
  }
  if (fusion.apart.size() == 1 || !accept(fusion)) return;
  for (const auto& [user, part, share] : parts) {
    steps.rename(user, tail.layer);
    steps.rewrite(user, part,
                  tail.tensors.with({{kScale, insert_share(steps, user, share, tail.tensors[kScale])},
                                     {kBias, insert_share(steps, user, share, tail.tensors[kBias])},
                                     {kY, steps[user].tensors[kY]}}));
  }
  steps.erase(at);
}

// A part that goes from a split straight into a concatenation has its gradient in the same channels of both.
// Their gradients can be one tensor, if nothing else touches the second until the first is dead.
void share_wide_tensor(Rewriter& steps, std::size_t at, const Accept& accept) {
  const core::Step copy = steps[at];
  const TensorId from = copy.tensors[core::Port::kX], to = copy.tensors[core::Port::kY];
  const core::Slices& slices = copy.op.slices;
  if (copy.op.kind != core::OpKind::kCopy || copy.op.epilogue != core::Epilogue{} || slices.x.pitch == 0 ||
      slices.x != slices.y || from == to)
    return;
  std::vector<std::size_t> before = steps.touching(from), after = steps.touching(to);
  std::erase(before, at);
  std::erase(after, at);
  if (steps.is_external(from) || steps.is_external(to) || before.empty() || after.empty() ||
      before.back() >= after.front() || !steps.is_unchanged(from, at, before.back() + 1))
    return;
  for (const std::size_t i : after) {
    if (i < at && touches(steps[i], to, slices.y, copy.op.shape.c, false)) return;
  }
  if (!accept({"passed on in place", copy.layer, steps.member_of(at), false, {copy.op}, {}})) return;
  steps.erase(at);
  steps.merge(from, to);
}

}  // namespace

void fuse_copies(Lowered& lowered, bool across_members, const Accept& accept) {
  if (std::ranges::none_of(lowered.program.steps, SliceCopy::fits, &core::Step::op)) return;
  apply_rule(lowered, tail_for_each_part, accept);
  Rewriter steps(lowered);
  for (std::size_t at = 0; at < steps.size(); ++at) {
    if (SliceCopy::fits(steps[at].op)) SliceCopy(steps, at).offer(across_members, accept);
  }
  steps.finish();
  if (across_members) apply_rule(lowered, share_wide_tensor, accept);
}

}  // namespace twinfuse::layers
