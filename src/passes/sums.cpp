#include "passes/sums.hpp"

#include <algorithm>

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
      steps.is_external(to) || steps.is_merged(from))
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
  for (const auto rule : {sum_in_convolution, sum_in_norm_gradient, add_to_original})
    apply_rule(lowered, rule, accept);
}

}  // namespace twinfuse::layers
