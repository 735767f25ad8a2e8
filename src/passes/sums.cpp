#include "passes/sums.hpp"

#include <algorithm>

#include "ops/options.hpp"
#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

using core::Op;
using core::OpKind;
using core::Step;
using enum core::Port;

// The one step that touches what `at` writes to the port, if it is in the same member and `at` could wait for
// it.
std::optional<std::size_t> reader_to_join(const Rewriter& steps, std::size_t at, core::Port port) {
  const TensorId result = steps[at].tensors[port];
  const std::vector<std::size_t> users = steps.users(result, at);
  if (users.size() != 1 || steps.is_crossing(result) || steps.member_of(users[0]) != steps.member_of(at) ||
      steps[users[0]].op.has_slices() || std::ranges::count(steps[users[0]].tensors, result) != 1)
    return std::nullopt;
  const auto stays = [&](TensorId each) {
    return each == kNoTensor || steps.is_unchanged(each, at, users[0]);
  };
  return std::ranges::all_of(steps[at].tensors, stays) ? std::optional(users[0]) : std::nullopt;
}

void sum_in_convolution(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step conv = steps[at];
  if (conv.op.kind != OpKind::kConvForward || conv.op != conv.op.bare() || conv.op.shape.groups != 1) return;
  const auto next = reader_to_join(steps, at, kY);
  if (!next) return;
  const Step sum = steps[*next];
  Op fused = conv.op;
  fused.epilogue.residual = core::Residual::kPlain;
  if (sum.op.kind != OpKind::kCopy || sum.op.epilogue != fused.epilogue ||
      !accept({"with its sum", conv.layer, steps.member_of(at), false, {conv.op, sum.op}, {fused}}))
    return;
  const TensorId other = sum.tensors[sum.tensors[kX] == conv.tensors[kY] ? kZ : kX];
  steps.rewrite(*next, fused, conv.tensors.with({{kZ, other}, {kY, sum.tensors[kY]}}));
  steps.rename(*next, conv.layer);
  steps.erase(at);
}

// A norm with a factor, and the shortcut's norm that adds it, are one pass.
void sum_of_two_norms(Rewriter& steps, std::size_t at, const Accept& accept) {
  using E = core::Epilogue;
  const Step first = steps[at];
  if (first.op.kind != OpKind::kTail || first.op.factor() == core::Factor::kNone ||
      !core::has_only<&E::factor>(first.op))
    return;
  const auto next = reader_to_join(steps, at, kY);
  if (!next) return;
  const Step sum = steps[*next];
  Op fused = sum.op;
  fused.epilogue.factor = first.op.factor();
  fused.epilogue.residual = core::Residual::kScaled;
  if (sum.op.kind != OpKind::kTail || sum.tensors[kZ] != first.tensors[kY] ||
      sum.op.epilogue.residual != core::Residual::kPlain ||
      !core::has_only<&E::residual, &E::activation>(sum.op) ||
      !accept(
          {"with the shortcut's norm", first.layer, steps.member_of(at), false, {first.op, sum.op}, {fused}}))
    return;
  steps.rewrite(*next, fused,
                sum.tensors.with({{kX, first.tensors[kX]},
                                  {kScale, first.tensors[kScale]},
                                  {kBias, first.tensors[kBias]},
                                  {kFactor, first.tensors[kFactor]},
                                  {kZ, sum.tensors[kX]},
                                  {kZScale, sum.tensors[kScale]},
                                  {kZBias, sum.tensors[kBias]}}));
  steps.erase(at);
}

// A pre-activation block starts with a norm of the last block's sum.
void statistics_of_sum(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step conv = steps[at];
  if (conv.op.kind != OpKind::kConvForward || conv.op.has_slices() ||
      conv.op.epilogue != core::Epilogue{.residual = core::Residual::kPlain})
    return;
  for (const std::size_t user : steps.touching(conv.tensors[kY])) {
    const Step statistics = steps[user];
    if (statistics.op.kind != OpKind::kStats || statistics.op.moments() != core::Moments::kCentred ||
        statistics.op.has_slices() || !steps.can_move_up(user, at, {conv.tensors[kY]}))
      continue;
    Op fused = conv.op;
    fused.epilogue.moments = core::Moments::kCentred;
    if (!accept({"its statistics with the sum before it",
                 statistics.layer,
                 steps.member_of(user),
                 true,
                 {conv.op, statistics.op},
                 {fused}}))
      return;
    steps.rewrite(at, fused,
                  conv.tensors.with(
                      {{kMoment1, statistics.tensors[kMoment1]}, {kMoment2, statistics.tensors[kMoment2]}}));
    return steps.erase(user);
  }
}

void sum_in_norm_gradient(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step apply = steps[at];
  const auto next = apply.op.kind == OpKind::kBnApply && apply.op == apply.op.bare()
                        ? reader_to_join(steps, at, kDx)
                        : std::nullopt;
  if (!next) return;
  const Step sum = steps[*next];
  Op fused = apply.op;
  fused.epilogue.accumulate = true;
  if (sum.op.kind != OpKind::kAdd || sum.tensors[kX] != apply.tensors[kDx] ||
      apply.tensors.contains(sum.tensors[kY]) ||
      !accept({"its gradient added in place",
               apply.layer,
               steps.member_of(at),
               false,
               {apply.op, sum.op},
               {fused}}))
    return;
  steps.rewrite(*next, fused, apply.tensors.with({{kDx, sum.tensors[kY]}}));
  steps.rename(*next, apply.layer);
  steps.erase(at);
}

// A shortcut's gradient starts as a copy of the sum's. They can be one tensor, if the sum's is dead by the
// time that anything adds to the copy.
void add_to_original(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step copy = steps[at];
  const TensorId from = copy.tensors[kDy], to = copy.tensors[kDx];
  if (copy.op.kind != OpKind::kActivationGrad || copy.op != copy.op.bare() || steps.is_external(from) ||
      steps.is_external(to))
    return;
  const std::size_t last_use = steps.touching(from).back(), last_of_copy = steps.touching(to).back();
  if (!steps.is_unchanged(to, at, last_use + 1) || steps.is_unchanged(to, last_use, last_of_copy + 1) ||
      !steps.is_unchanged(from, at, last_use + 1) ||
      !accept({"its shortcut's gradient in place", copy.layer, steps.member_of(at), false, {copy.op}, {}}))
    return;
  steps.erase(at);
  steps.merge(from, to);
}

}  // namespace

void fuse_sums(Lowered& lowered, const Accept& accept) {
  for (const auto rule : {sum_in_convolution, sum_of_two_norms, sum_in_norm_gradient, add_to_original})
    apply_rule(lowered, rule, accept);
}

void fuse_statistics_of_sums(Lowered& lowered, const Accept& accept) {
  apply_rule(lowered, statistics_of_sum, accept);
}

}  // namespace twinfuse::layers
