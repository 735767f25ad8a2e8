#include "passes/pairs.hpp"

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

bool is_one_by_one(const Op& op, OpKind kind) {
  const core::Geometry& g = op.shape;
  return op.kind == kind && g.r * g.s == 1 && g.groups == 1 && g.stride_h * g.stride_w == 1;
}

bool is_linear(const Op& op, OpKind kind) { return op.kind == kind && op.shape.is_linear(); }

bool is_depthwise(const Op& op, OpKind kind) { return op.kind == kind && op.shape.is_depthwise(); }

// The tensor at the first op's port `from` is at the second one's port `to`.
struct Pattern {
  const char* rule;
  Port from, to;
  bool (*first)(const Op&);
  bool (*second)(const Op&);
  bool saves_only_a_launch = false;
};

// A step joins one pair only, so those that save it the most come first.
constexpr std::array kPatterns{
    Pattern{"one kernel with its activation", Port::kY, Port::kX,
            [](const Op& op) { return is_linear(op, OpKind::kConvForward); },
            [](const Op& op) { return op.kind == OpKind::kCopy && op.activation().present(); }, true},
    Pattern{
        "the activation's gradient in its data gradient", Port::kDx, Port::kDy,
        [](const Op& op) { return is_linear(op, OpKind::kDataGrad); },
        [](const Op& op) { return op.kind == OpKind::kActivationGrad && op.gate() == core::Gate::kInput; },
        true},
    Pattern{"its bias gradient in its weight gradient", Port::kDy, Port::kDy,
            [](const Op& op) { return is_linear(op, OpKind::kWeightGrad); },
            [](const Op& op) { return op.kind == OpKind::kBiasGrad; }, true},
    Pattern{"one kernel with the next convolution", Port::kY, Port::kX,
            [](const Op& op) {
              return is_one_by_one(op, OpKind::kConvForward) && op.epilogue.residual != core::Residual::kNone;
            },
            [](const Op& op) {
              return is_one_by_one(op, OpKind::kConvForward) && op.moments() != core::Moments::kNone;
            }},
    Pattern{"its products in the data gradient", Port::kDx, Port::kDy,
            [](const Op& op) { return is_one_by_one(op, OpKind::kDataGrad); },
            [](const Op& op) { return op.kind == OpKind::kProducts; }},
    Pattern{"both gradients in one kernel", Port::kDy, Port::kDy,
            [](const Op& op) { return is_one_by_one(op, OpKind::kDataGrad); },
            [](const Op& op) { return is_one_by_one(op, OpKind::kWeightGrad); }},
    Pattern{"both gradients in one kernel", Port::kDy, Port::kDy,
            [](const Op& op) { return is_depthwise(op, OpKind::kDataGrad); },
            [](const Op& op) { return is_depthwise(op, OpKind::kWeightGrad); }}};

class Pairer {
 public:
  Pairer(Lowered& lowered, const Accept& accept)
      : steps_(lowered), forward_steps_(lowered.forward_steps), accept_(accept) {}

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
  bool is_free(std::size_t step) const { return !steps_.is_erased(step) && !steps_[step].op.is_pair(); }

  bool fits(const Pattern& pattern, std::size_t first, std::size_t second) const {
    const TensorId shared = steps_[first].tensors[pattern.from];
    if (!is_free(second) || !pattern.second(steps_[second].op) ||
        steps_[second].tensors[pattern.to] != shared)
      return false;
    const bool chained = pattern.from != pattern.to;
    if (first >= forward_steps_ &&
        !(steps_.may_run_unasked(steps_[second]) && (chained || steps_.may_run_unasked(steps_[first]))))
      return false;
    if (chained)
      return !steps_[first].op.has_slices() && !steps_[second].op.has_slices() &&
             steps_.can_move_up(second, first, {shared});
    return steps_.can_move_up(std::max(first, second), std::min(first, second), {});
  }

  bool offer(const Pattern& pattern, std::size_t first, std::size_t second) {
    const Step one = steps_[first], other = steps_[second];
    const Link link = pattern.from != pattern.to                         ? Link::kResult
                      : one.tensors[Port::kX] == other.tensors[Port::kX] ? Link::kDyAndX
                                                                         : Link::kDy;
    const std::optional<Step> group =
        core::assemble(core::paired(one.op, other.op, link), std::array{one, other});
    const auto [early, late] = std::minmax(first, second);
    const std::size_t member = steps_.member_of(early);
    if (!group || !accept_({pattern.rule,
                            steps_[early].layer,
                            member,
                            false,
                            {one.op, other.op},
                            {group->op},
                            pattern.saves_only_a_launch}))
      return false;
    steps_.replace(early, *group);
    steps_.erase(late);
    return true;
  }

  Rewriter steps_;
  std::size_t forward_steps_;
  const Accept& accept_;
};

// The data gradient of a strided 1x1 convolution is mostly zeros. Where a pair adds to it, only the other
// pixels are written, and the pair spreads them out.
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
  if (sum.op.kind != OpKind::kDataGrad || !sum.op.is_pair() || !sum.op.epilogue.accumulate ||
      sum.tensors[Port::kDx] != dx || sum.op.has_slices())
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

void fuse_pairs(Lowered& lowered, const Accept& accept) {
  Pairer(lowered, accept).run();
  apply_rule(lowered, keep_compact, accept);
}

}  // namespace twinfuse::layers
