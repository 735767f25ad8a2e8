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

// The kFinalize of a training norm, whose scale a pool or a factor's gradient applies.
std::optional<Step> finalize_before(const Rewriter& steps, const Step& reader) {
  if (!reader.op.prologue.affine || reader.op.half_scale || reader.op.has_slices()) return std::nullopt;
  const Step& first = steps[steps.touching(reader.tensors[kScale]).front()];
  return first.op.kind == OpKind::kFinalize && first.op.mode == Mode::kTrain ? std::optional(first)
                                                                             : std::nullopt;
}

// At the factor's gradient. It reads what the norm's sums need, though their factors are not known yet. There
// is no f32 kernel for that.
void norm_sums_with_factor_gradient(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step sums = steps[at];
  if (sums.op.kind != OpKind::kFactorGrad || sums.op.factor() != Factor::kImageChannel ||
      sums.op.dtype == DType::kF32)
    return;
  const std::optional<Step> finalize = finalize_before(steps, sums);
  if (!finalize) return;
  for (const std::size_t user : steps.touching(sums.tensors[kX])) {
    const Step norm = steps[user];
    if (user < at || norm.op.kind != OpKind::kTailGrad || !norm.op.prologue.excited ||
        norm.op.mode != Mode::kTrain || norm.tensors[kDy] != sums.tensors[kDy] ||
        norm.tensors[kMean] != finalize->tensors[kMean] ||
        norm.op.activation().with(core::Gate::kNone) != sums.op.prologue.activation ||
        !steps.is_unchanged(sums.tensors[kDy], at, user))
      continue;
    const auto like_norm = [&](OpKind kind) { return Op{kind, norm.op.shape, norm.op.dtype}; };
    Op planes = like_norm(OpKind::kPlaneSums), apply = like_norm(OpKind::kBnApply);
    const Op totals = like_norm(OpKind::kExcitedSums);
    planes.epilogue.activation = norm.op.activation();
    apply.prologue = norm.op.prologue;
    if (!accept({"its gradient sums with the factor's gradient",
                 norm.layer,
                 steps.member_of(at),
                 false,
                 {sums.op, norm.op},
                 {planes, totals, apply}}))
      return;
    const core::Binding made =
        steps.rewrite(at, planes, norm.tensors.with({{kDFactor, sums.tensors[kDFactor]}}));
    steps.rewrite(user, apply, steps.insert(user, totals, made));
    return;
  }
}

// At the pool. A 1x1 convolution and a norm are linear, so each image's mean is beta + scale * w (m - M),
// where m is that image's mean of the convolution's input and M the batch's. The means are never rounded
// before most of them has cancelled.
void squeeze_before_convolution(Rewriter& steps, std::size_t at, const Accept& accept) {
  const Step pool = steps[at];
  if (pool.op.kind != OpKind::kAvgPool || pool.op.prologue.activation.present()) return;
  const std::optional<Step> finalize = finalize_before(steps, pool);
  if (!finalize) return;
  const std::size_t first = steps.touching(pool.tensors[kX]).front();
  const Step conv = steps[first];
  const core::Geometry& g = conv.op.shape;
  if (conv.op.kind != OpKind::kConvForward || !g.is_pointwise() || conv.op.has_slices() ||
      conv.op.half_scale || conv.op.epilogue != Epilogue{.moments = core::Moments::kCentred} ||
      conv.tensors[kMoment1] != finalize->tensors[kMoment1] ||
      steps.member_of(first) != steps.member_of(at) || !steps.is_unchanged(conv.tensors[kX], first, at))
    return;
  const core::Geometry means{.n = g.n, .c = g.c};
  const DType dtype = pool.op.dtype;
  const Op narrow{.kind = OpKind::kAvgPool,
                  .shape = g.input(),
                  .dtype = dtype,
                  .prologue = conv.op.prologue,
                  .epilogue = {.relative = true}},
      batch{.kind = OpKind::kStats, .shape = means, .dtype = dtype, .epilogue = conv.op.epilogue},
      centre{.kind = OpKind::kBias, .shape = means, .dtype = dtype, .epilogue = {.alpha = -1}},
      product{.shape = {.n = g.n, .c = g.c, .k = g.k},
              .dtype = dtype,
              .tf32 = conv.op.tf32,
              .epilogue = {.affine = core::Affine::kScaleBias}};
  if (!accept({"squeezed before its convolution",
               finalize->layer,
               steps.member_of(at),
               false,
               {pool.op},
               {narrow, batch, centre, product}}))
    return;
  const TensorId relative = steps.insert(at, narrow, conv.tensors.with({{kY, kNoTensor}}))[kY];
  const TensorId mean = steps.insert(at, batch, {{kX, relative}})[kMoment1];
  const TensorId centred = steps.insert(at, centre, {{kX, relative}, {kBeta, mean}})[kY];
  steps.rewrite(
      at, product,
      pool.tensors.with({{kX, centred}, {kW, conv.tensors[kW]}, {kBias, finalize->tensors[kBeta]}}));
}

}  // namespace

void fuse_squeeze_excite(Lowered& lowered, bool across_members, const Accept& accept) {
  apply_rule(lowered, excite_in_norm_gradient, accept);
  apply_rule(lowered, norm_in_squeeze_excite, accept);  // It needs the factor's gradient as an op of its own.
  if (!across_members) return;
  apply_rule(lowered, norm_sums_with_factor_gradient, accept);
  apply_rule(lowered, squeeze_before_convolution, accept);
}

}  // namespace twinfuse::layers
