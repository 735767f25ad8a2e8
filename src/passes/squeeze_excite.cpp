#include "passes/squeeze_excite.hpp"

#include <algorithm>

#include "ops/group.hpp"
#include "ops/options.hpp"
#include "passes/rewriter.hpp"

namespace twinfuse::layers {
namespace {

using core::Epilogue;
using core::Factor;
using core::Op;
using core::OpKind;
using core::Step;
using enum core::Port;

bool in_one_member(const Rewriter& steps, std::size_t at, const std::vector<std::size_t>& others) {
  return std::ranges::all_of(others,
                             [&](std::size_t i) { return steps.member_of(i) == steps.member_of(at); });
}

// At the product's two gradients. The norm's gradient then multiplies dy itself, and adds the pool's part.
void excite_in_norm_gradient(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step product = steps[at];
  if (product.op.companion.kind != OpKind::kFactorGrad || product.op.factor() != Factor::kImageChannel)
    return;
  const TensorId dx = product.tensors[kDx];
  const std::vector<std::size_t> users = steps.users(dx, at);
  if (users.size() != 2 || steps.is_crossing(dx) || !in_one_member(steps, at, users)) return;
  const Step sum = steps[users[0]], norm = steps[users[1]];
  if (sum.op.kind != OpKind::kAdd || sum.op.has_slices() || sum.tensors[kY] != dx ||
      norm.op.kind != OpKind::kTailGrad || norm.tensors[kDy] != dx ||
      !core::has_only<&Op::mode, &core::Prologue::activation>(norm.op) ||
      (norm.op.gate() != core::Gate::kNone && norm.op.gate() != core::Gate::kRecompute))
    return;
  const std::vector<std::size_t> part = steps.touching(sum.tensors[kX]);
  const Step pool = steps[part.front()];
  if (part.size() != 2 || pool.op.kind != OpKind::kAvgPoolGrad || pool.tensors[kDx] != sum.tensors[kX] ||
      !steps.is_unchanged(pool.tensors[kDy], part.front(), users[1]) ||
      !steps.is_unchanged(product.tensors[kDy], at, users[1]))
    return;
  const core::Member sums = core::members(product.op).back();
  Op excited = norm.op;
  excited.prologue.excited = true;
  if (!accept({"the excitation in its gradient",
               norm.layer,
               steps.member_of(at),
               false,
               {product.op, pool.op, sum.op, norm.op},
               {sums.op, excited}}))
    return;
  steps.rewrite(at, sums.op, sums.pick(product.tensors));
  steps.rewrite(
      users[1], excited,
      norm.tensors.with(
          {{kDy, product.tensors[kDy]}, {kFactor, product.tensors[kFactor]}, {kZ, pool.tensors[kDy]}}));
  steps.erase(part.front());
  steps.erase(users[0]);
}

// The reader of a tail's result, with the tail as a part of it. Nothing if it cannot take that.
std::optional<Op> with_tail(const Op& tail, Op reader) {
  const core::ActivationStage activation = tail.epilogue.activation;
  if ((reader.kind == OpKind::kAvgPool || reader.kind == OpKind::kFactorGrad) && !reader.prologue.affine) {
    reader.prologue.affine = true;
    reader.prologue.activation = activation;
    return reader;
  }
  if (reader.kind != OpKind::kCopy || reader.factor() != Factor::kImageChannel ||
      !core::has_only<&Epilogue::factor, &Epilogue::residual, &Epilogue::activation>(reader) ||
      (activation.present() && reader.activation().present()))
    return std::nullopt;
  reader.kind = OpKind::kTail;
  reader.epilogue.activates_first = activation.present();
  if (activation.present()) reader.epilogue.activation = activation;
  return reader;
}

// At a tail. The pool, the product and the factor's gradient each apply the norm as they read.
void norm_in_squeeze_excite(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step tail = steps[at];
  if (tail.op.kind != OpKind::kTail || !core::has_only<&Epilogue::activation>(tail.op) ||
      tail.op.gate() != core::Gate::kNone || steps.is_crossing(tail.tensors[kY]))
    return;
  const std::vector<std::size_t> users = steps.users(tail.tensors[kY], at);
  if (users.size() < 2 || !in_one_member(steps, at, users)) return;
  Fusion fusion{"applied by the squeeze-excite", tail.layer, steps.member_of(at), false, {tail.op}, {}};
  for (const std::size_t user : users) {
    const Step& reader = steps[user];
    const std::optional<Op> fused = with_tail(tail.op, reader.op);
    if (!fused || reader.tensors[kX] != tail.tensors[kY] ||
        std::ranges::count(reader.tensors, tail.tensors[kY]) != 1)
      return;
    fusion.apart.push_back(reader.op);
    fusion.fused.push_back(*fused);
  }
  if (!accept(fusion)) return;
  for (std::size_t i = 0; i < users.size(); ++i) {
    steps.rewrite(
        users[i], fusion.fused[i],
        steps[users[i]].tensors.with(
            {{kX, tail.tensors[kX]}, {kScale, tail.tensors[kScale]}, {kBias, tail.tensors[kBias]}}));
  }
  steps.erase(at);
}

}  // namespace

void fuse_squeeze_excite(Lowered& lowered, const Accept& accept) {
  apply_rule(lowered, excite_in_norm_gradient, accept);
  apply_rule(lowered, norm_in_squeeze_excite, accept);  // It needs the factor's gradient as an op of its own.
}

}  // namespace twinfuse::layers
