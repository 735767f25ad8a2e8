#include "passes/attachments.hpp"

#include <array>

#include "ops/group.hpp"
#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

using core::Made;
using core::Op;
using core::OpKind;
using core::Step;
using enum core::Port;

// A pivoted tail runs in the kernel that takes its result's Gram matrix.
void tail_in_gram_matrix(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step& tail = steps[at];
  if (!tail.op.epilogue.pivoted) return;
  for (const std::size_t reader : steps.users(tail.tensors[kY], at)) {
    Op op = steps[reader].op;
    if (!op.gram || !steps.can_move_up(reader, at, {tail.tensors[kY]})) continue;
    op.attached.tail = Made::kStored;
    const std::optional<Step> group = core::assemble(op, std::array{tail, steps[reader]});
    if (!group || !accept({"the Gram matrix as it is applied",
                           tail.layer,
                           steps.member_of(at),
                           false,
                           {tail.op, steps[reader].op},
                           {op}}))
      return;
    steps.replace(at, *group);
    return steps.erase(reader);
  }
}

// Or every reader runs it, so that its result is neither written nor saved. The first is the Gram matrix.
void tail_in_every_reader(Rewriter& steps, std::size_t at, const Accept& accept) {
  const bool alone = steps[at].op.epilogue.pivoted;
  if (!alone && steps[at].op.attached.tail != Made::kStored) return;
  const Step tail = core::member_steps(steps[at]).front();
  const TensorId x = tail.tensors[kX], y = tail.tensors[kY];
  if (steps.is_external(x) || steps.is_external(y) || steps.is_crossing(y)) return;
  Fusion fusion{"applied again by each reader", tail.layer, steps.member_of(at), false, {}, {}};
  std::vector<std::pair<std::size_t, Step>> groups;
  for (const std::size_t reader : steps.touching(y)) {
    Op op = steps[reader].op;
    fusion.apart.push_back(op);
    if (alone && reader == at) continue;
    op.attached.tail = Made::kTransient;
    const std::optional<Step> group = reader == at ? core::assemble(op, std::array{steps[at]})
                                                   : core::assemble(op, std::array{tail, steps[reader]});
    if (!group) return;
    groups.emplace_back(reader, *group);
    fusion.fused.push_back(op);
  }
  if (!accept(fusion)) return;
  for (const auto& [reader, group] : groups) steps.replace(reader, group);
  if (alone) steps.erase(at);
}

// A training kTailGrad as kBnSums and kBnApply. The coefficients have no tensors yet.
std::array<Step, 2> halves_of(const Step& gradient) {
  std::array halves{gradient, gradient};
  halves[0].op.kind = OpKind::kBnSums;
  halves[1].op.kind = OpKind::kBnApply;
  return halves;
}

// The only reader of a norm's gradient makes that itself, and nothing writes it.
bool apply_in_sole_reader(Rewriter& steps, std::size_t at, std::size_t reader, const Accept& accept) {
  const Step norm = steps[at];
  const TensorId dx = norm.tensors[kDx];
  const bool whole = norm.op.kind == OpKind::kTailGrad;
  auto [sums, apply] = halves_of(norm);
  Op op = steps[reader].op;
  if (!can_follow_bn_apply(op) || steps.is_crossing(dx) || !steps.can_move_down(at, reader, {dx}))
    return false;
  op.attached.bn_apply = Made::kTransient;
  op.attached.unpools = norm.op.prologue.unpool;
  op.attached.excited = norm.op.prologue.excited && !whole;  // A kTailGrad's halves would round differently.
  if (!core::assemble(op, std::array{apply, steps[reader]})) return false;
  if (!accept({"its gradient applied by the convolution's",
               norm.layer,
               steps.member_of(at),
               false,
               {norm.op, steps[reader].op},
               whole ? std::vector{sums.op, op} : std::vector{op}}))
    return false;
  if (whole) {
    apply.tensors = steps.rewrite(at, sums.op, sums.tensors);
  } else {
    steps.erase(at);
  }
  steps.replace(reader, core::assemble(op, std::array{apply, steps[reader]}).value());
  return true;
}

// Where both gradients of a convolution read it, one of them makes and writes it.
void apply_in_one_reader(Rewriter& steps, std::size_t at, std::vector<std::size_t> readers,
                         const Accept& accept) {
  const Step apply = steps[at];
  std::stable_partition(readers.begin(), readers.end(),
                        [&](std::size_t i) { return steps[i].op.kind == OpKind::kDataGrad; });
  for (const std::size_t reader : readers) {
    Op op = steps[reader].op;
    if (!can_follow_bn_apply(op) || !steps.may_run_unasked(steps[reader]) ||
        !steps.can_move_up(reader, at, {apply.tensors[kDx]}))
      continue;
    op.attached.bn_apply = Made::kStored;
    const std::optional<Step> group = core::assemble(op, std::array{apply, steps[reader]});
    const char* const rule = op.kind == OpKind::kDataGrad ? "its gradient applied by the data gradient"
                                                          : "its gradient applied by the weight gradient";
    if (!group ||
        !accept({rule, apply.layer, steps.member_of(at), false, {apply.op, steps[reader].op}, {op}}))
      continue;
    steps.replace(at, *group);
    return steps.erase(reader);
  }
}

void apply_in_convolution(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Op& op = steps[at].op;
  const bool applies = op.kind == OpKind::kBnApply;
  if (!applies && (op.kind != OpKind::kTailGrad || op.mode != Mode::kTrain)) return;
  const std::vector<std::size_t> readers = steps.users(steps[at].tensors[kDx], at);
  if (readers.size() == 1 && apply_in_sole_reader(steps, at, readers.front(), accept)) return;
  if (applies) apply_in_one_reader(steps, at, readers, accept);
}

// The kernel that adds up a norm's sums also finalizes them.
void finalize_with_sums(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step finalize = steps[at];
  if (finalize.op.kind != OpKind::kFinalize || finalize.op.moments() != core::Moments::kCentred) return;
  const std::size_t summer = steps.touching(finalize.tensors[kMoment1]).front();
  Op op = steps[summer].op;
  op.attached.finalize = true;
  op.eps = finalize.op.eps;
  op.momentum = finalize.op.momentum;
  const std::optional<Step> group = core::assemble(op, std::array{steps[summer], finalize});
  const core::Binding& own = finalize.tensors;
  if (!group || !steps.can_move_up(at, summer, {own[kMoment1], own[kMoment2], own[kShift]}) ||
      !accept({"finalized with its sums",
               finalize.layer,
               steps.member_of(at),
               false,
               {steps[summer].op, finalize.op},
               {op},
               true}))
    return;
  steps.replace(summer, *group);
  steps.erase(at);
}

}  // namespace

bool can_follow_bn_apply(const Op& op) {
  return (op.kind == OpKind::kDataGrad || op.kind == OpKind::kWeightGrad) && op.slices.dy.pitch == 0 &&
         op.attached.bn_apply == Made::kNo;
}

void attach_norm_ops(Lowered& lowered, const Accept& accept) {
  for (const auto rule :
       {tail_in_gram_matrix, apply_in_convolution, tail_in_every_reader, finalize_with_sums})
    apply_rule(lowered, rule, accept);
}

}  // namespace twinfuse::layers
