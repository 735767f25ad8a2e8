#include "passes/copies.hpp"

#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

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
      if (i == at_ || (i > at_) != after) return false;
      return std::ranges::any_of(core::ports(steps_[i].op), [&](const core::PortInfo& info) {
        const bool overlaps = tensor == narrow_ || (info.slice.first < wide_.slice.first + copy_.op.shape.c &&
                                                    wide_.slice.first < info.slice.first + info.shape.back());
        return steps_[i].tensors[info.port] == tensor && overlaps && (info.writes() || !only_writes);
      });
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

}  // namespace

void fuse_copies(Lowered& lowered, bool across_members, const Accept& accept) {
  if (std::ranges::none_of(lowered.program.steps, SliceCopy::fits, &core::Step::op)) return;
  Rewriter steps(lowered);
  for (std::size_t at = 0; at < steps.size(); ++at) {
    if (SliceCopy::fits(steps[at].op)) SliceCopy(steps, at).offer(across_members, accept);
  }
  steps.finish();
}

}  // namespace twinfuse::layers
