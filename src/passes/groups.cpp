#include "passes/groups.hpp"

#include <array>

#include "ops/group.hpp"
#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

using core::Link;
using core::Op;
using core::OpKind;
using core::Port;
using core::Step;

// Strides are the same at every size, as a rule's places have to be.
bool is_one_by_one(const Op& op, OpKind kind) {
  const core::Geometry& g = op.shape;
  return op.kind == kind && g.r * g.s == 1 && g.groups == 1 && g.stride_h * g.stride_w == 1;
}

bool is_depthwise(const Op& op, OpKind kind) {
  return op.kind == kind && op.shape.groups > 1 && op.shape.groups == op.shape.c;
}

// The tensor at the first op's port `from` is at the second one's port `to`.
struct Pattern {
  const char* rule;
  Port from, to;
  bool (*first)(const Op&);
  bool (*second)(const Op&);
};

// Those that save the most come first, since a step joins one group only.
constexpr std::array kPatterns{
    Pattern{"one kernel with the next convolution", Port::kY, Port::kX,
            [](const Op& op) {
              return is_one_by_one(op, OpKind::kConvForward) && op.epilogue.residual != core::Residual::kNone;
            },
            [](const Op& op) {
              return is_one_by_one(op, OpKind::kConvForward) && op.moments() != core::Moments::kNone;
            }},
    Pattern{"the Gram matrix as it is applied", Port::kY, Port::kX,
            [](const Op& op) { return op.epilogue.pivoted; }, [](const Op& op) { return op.gram; }},
    Pattern{"its products in the data gradient", Port::kDx, Port::kDy,
            [](const Op& op) { return is_one_by_one(op, OpKind::kDataGrad); },
            [](const Op& op) { return op.kind == OpKind::kProducts; }},
    Pattern{"both gradients in one kernel", Port::kDy, Port::kDy,
            [](const Op& op) { return is_one_by_one(op, OpKind::kDataGrad); },
            [](const Op& op) { return is_one_by_one(op, OpKind::kWeightGrad); }},
    Pattern{"both gradients in one kernel", Port::kDy, Port::kDy,
            [](const Op& op) { return is_depthwise(op, OpKind::kDataGrad); },
            [](const Op& op) { return is_depthwise(op, OpKind::kWeightGrad); }},
    Pattern{"its gradient applied by the data gradient", Port::kDx, Port::kDy,
            [](const Op& op) { return op.kind == OpKind::kBnApply && !op.epilogue.accumulate; },
            [](const Op& op) { return op.kind == OpKind::kDataGrad && op.shape.groups == 1; }}};

// Whether `one` writes a tensor that `other` touches, `spared` aside.
bool writes_into(const Step& one, const Step& other, TensorId spared = kNoTensor) {
  return std::ranges::any_of(core::ports(one.op), [&](const core::PortInfo& info) {
    const TensorId tensor = one.tensors[info.port];
    return info.writes() && tensor != spared && other.tensors.contains(tensor);
  });
}

class Grouper {
 public:
  Grouper(Lowered& lowered, const Accept& accept)
      : steps_(lowered),
        forward_steps_(lowered.forward_steps),
        synchronized_(std::ranges::any_of(lowered.program.steps, &Op::is_exchange, &Step::op)),
        accept_(accept) {}

  void run() {
    for (const Pattern& pattern : kPatterns) {
      for (std::size_t first = 0; first < steps_.size(); ++first) {
        if (!is_free(first) || !pattern.first(steps_[first].op)) continue;
        for (const std::size_t second : steps_.touching(steps_[first].tensors[pattern.from])) {
          if (fits(pattern, first, second) && offer(pattern, first, second)) break;
        }
      }
    }
    steps_.finish();
  }

 private:
  bool is_free(std::size_t step) const {
    return !steps_.is_erased(step) && !steps_[step].op.is_group() && !steps_[step].op.has_slices();
  }

  // A backward call skips the steps that its gradients do not need, but a group runs whole. That must not
  // make it read an x that the caller has left out, or reach an exchange that other ranks skip.
  bool may_run_unasked(const Step& step) const {
    return !steps_.is_external(step.tensors[Port::kX]) && !steps_.is_external(step.tensors[Port::kDx]) &&
           !(synchronized_ && step.op.epilogue.accumulate);
  }

  bool fits(const Pattern& pattern, std::size_t first, std::size_t second) const {
    constexpr std::size_t kFarthest = 16;  // A step that moves up further holds its results for too long.
    const auto [early, late] = std::minmax(first, second);
    const TensorId shared = steps_[first].tensors[pattern.from];
    if (!is_free(second) || !pattern.second(steps_[second].op) ||
        steps_[second].tensors[pattern.to] != shared || (early < forward_steps_) != (late < forward_steps_) ||
        late - early > kFarthest)
      return false;
    const bool chained = pattern.from != pattern.to;
    if (first >= forward_steps_ &&
        !(may_run_unasked(steps_[second]) && (chained || may_run_unasked(steps_[first]))))
      return false;
    if ((chained && second < first) || writes_into(steps_[second], steps_[first]) ||
        writes_into(steps_[first], steps_[second], chained ? shared : kNoTensor))
      return false;
    for (std::size_t i = early + 1; i < late; ++i) {
      if (steps_.is_erased(i)) continue;
      if (steps_[i].op.is_exchange() || writes_into(steps_[i], steps_[late]) ||
          writes_into(steps_[late], steps_[i]))
        return false;
    }
    return true;
  }

  bool offer(const Pattern& pattern, std::size_t first, std::size_t second) {
    const Step one = steps_[first], other = steps_[second];
    const Link link = pattern.from != pattern.to                         ? Link::kResult
                      : one.tensors[Port::kX] == other.tensors[Port::kX] ? Link::kDyAndX
                                                                         : Link::kDy;
    const std::optional<Op> group = core::grouped(one.op, other.op, link);
    const auto [early, late] = std::minmax(first, second);
    const std::size_t member = steps_.member_of(early);
    if (!group || !accept_({pattern.rule, steps_[early].layer, member, false, {one.op, other.op}, {*group}}))
      return false;
    steps_.rewrite(early, *group, core::grouped(*group, one.tensors, other.tensors));
    steps_.name(early, one, other);
    steps_.erase(late);
    return true;
  }

  Rewriter steps_;
  std::size_t forward_steps_;
  bool synchronized_;
  const Accept& accept_;
};

// The data gradient of a strided 1x1 convolution is mostly zeros. Where a group adds to it, only the other
// pixels are written, and the group spreads them out.
void keep_compact(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step strided = steps[at];
  const core::Geometry& g = strided.op.shape;
  core::Geometry window = g.input();
  window.k = g.k;
  window.stride_h = window.stride_w = 2;
  if (strided.op.kind != OpKind::kDataGrad || strided.op != strided.op.bare() || g != window) return;
  const TensorId dx = strided.tensors[Port::kDx];
  const std::vector<std::size_t> users = steps.users(dx, at);
  // The audit takes each block's share of a gradient from the tensor itself.
  if (users.empty() || steps.member_of(users.front()) != steps.member_of(at)) return;
  const Step sum = steps[users.front()];
  if (sum.op.kind != OpKind::kDataGrad || !sum.op.is_group() || !sum.op.epilogue.accumulate ||
      sum.tensors[Port::kDx] != dx)
    return;
  Op dense = strided.op, spreading = sum.op;
  dense.shape = {.n = g.n, .h = g.p(), .w = g.q(), .c = g.c, .k = g.k};
  spreading.epilogue.accumulate = false;
  spreading.epilogue.spread = 2;
  if (!accept({"its gradient without the zeros",
               strided.layer,
               steps.member_of(at),
               false,
               {strided.op, sum.op},
               {dense, spreading}}))
    return;
  const TensorId compact =
      steps.rewrite(at, dense, strided.tensors.with({{Port::kDx, kNoTensor}}))[Port::kDx];
  steps.rewrite(users.front(), spreading, sum.tensors.with({{Port::kZ, compact}}));
}

}  // namespace

void fuse_groups(Lowered& lowered, const Accept& accept) {
  Grouper(lowered, accept).run();
  apply_rule(lowered, keep_compact, accept);
}

}  // namespace twinfuse::layers
