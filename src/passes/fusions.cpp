#include "passes/fusions.hpp"

#include "passes/attachments.hpp"
#include "passes/copies.hpp"
#include "passes/pairs.hpp"
#include "passes/rewriter.hpp"
#include "passes/squeeze_excite.hpp"
#include "passes/sums.hpp"

namespace twinfuse::layers {
namespace {

using core::Binding;
using core::Gate;
using core::Op;
using core::OpKind;
using core::Step;
using enum core::Port;

bool has_sums_to_give(const Op& op) {
  return op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain && !op.prologue.unpool &&
         op.factor() == core::Factor::kNone;
}

// `base`, with what it lacks from `more`.
Binding joined(Binding base, const Binding& more) {
  std::ranges::transform(base, more, base.begin(),
                         [](TensorId own, TensorId other) { return own != kNoTensor ? own : other; });
  return base;
}

// Each rule looks at one step, and at the one that alone reads its result.
class Rules {
 public:
  Rules(Rewriter& steps, Reach reach, const Accept& accept) : steps_(steps), reach_(reach), accept_(accept) {}

  // A data gradient applies the gate that follows it. Before an exchange, the gate comes with its sums.
  void gate_in_data_gradient(std::size_t at) {
    const auto from = reader_of_data_gradient(at);
    if (!from) return;
    const Step conv = steps_[at], gate = steps_[*from];
    if (gate.op.kind != OpKind::kActivationGrad || gate.op.factor() != core::Factor::kNone ||
        (gate.op.gate() != Gate::kBits && !gate.op.epilogue.bn_sums))
      return;
    Op fused = conv.op;
    fused.epilogue.activation = gate.op.activation();
    fused.epilogue.bn_sums = gate.op.epilogue.bn_sums;
    if (!offer(fused.epilogue.bn_sums ? kSumsRule : kGateRule, *from, at, {conv.op, gate.op}, {fused}))
      return;
    note_gate(at, *from);
    const TensorId gated = gate.tensors[kDx];
    steps_.rewrite(at, fused, joined(conv.tensors.with({{kDx, gated}}), gate.tensors));
    steps_.erase(*from);
    steps_.merge(conv.tensors[kDx], gated);
    if (fused.epilogue.bn_sums) return;
    // A projection's batch norm may read the gated gradient too.
    for (const std::size_t user : steps_.users(gated, at)) {
      const Step& step = steps_[user];
      if (has_sums_to_give(step.op) && step.op.gate() == Gate::kNone && !step.op.prologue.fork &&
          step.tensors[kDy] == gated && steps_.could_run_after(user, at))
        return take_sums(at, user);
    }
  }

  // A data gradient applies a batch norm's gate, and takes its sums if it can.
  void sums_in_data_gradient(std::size_t at) {
    const auto from = reader_of_data_gradient(at);
    if (!from) return;
    const Op& tail = steps_[*from].op;
    if (!has_sums_to_give(tail) || (tail.gate() != Gate::kBits && tail.gate() != Gate::kRecompute)) return;
    if (reach_ == Reach::kMasks && tail.gate() == Gate::kBits) return take_mask(at, *from);
    take_sums(at, *from);
  }

  // The Gram form's two readers of a gradient apply its drop path, so that the product is never written.
  void factor_in_gram_gradients(std::size_t at) {
    const Step product = steps_[at];
    if (product.op.kind != OpKind::kActivationGrad || product.op.is_group() ||
        product.op.epilogue != core::Epilogue{.factor = core::Factor::kImage})
      return;
    const std::vector<std::size_t> readers = steps_.users(product.tensors[kDx], at);
    std::vector<Op> apart{product.op}, fused;
    for (const std::size_t reader : readers) {
      const Step& step = steps_[reader];
      const bool is_gram = step.op.kind == OpKind::kProducts || step.op.epilogue.corrected;
      if (!is_gram || step.tensors[kDy] != product.tensors[kDx] ||
          !steps_.is_unchanged(product.tensors[kDy], at, reader))
        return;
      apart.push_back(step.op);
      fused.push_back(step.op);
      fused.back().prologue.factor = core::Factor::kImage;
    }
    if (readers.empty() || !offer("its factor in its gradients", at, at, apart, fused)) return;
    for (std::size_t i = 0; i < readers.size(); ++i) {
      steps_.rewrite(readers[i], fused[i],
                     steps_[readers[i]].tensors.with(
                         {{kDy, product.tensors[kDy]}, {kFactor, product.tensors[kFactor]}}));
    }
    steps_.erase(at);
  }

  // A max pool applies the scale, bias and ReLU before it, so that their result is never written.
  void tail_in_max_pool(std::size_t at) {
    const Step& tail = steps_[at];
    if (tail.op.kind != OpKind::kTail || !tail.op.has_relu() ||
        tail.op.epilogue.residual != core::Residual::kNone || tail.op.has_mask() ||
        tail.op.epilogue.pivoted || tail.op.has_general_stages())
      return;
    const auto next = sole_reader(at, kY);
    if (!next || steps_[*next].op.kind != OpKind::kMaxPool || !are_neighbours(at, *next)) return;
    const Step& pool = steps_[*next];
    Op fused = pool.op;
    fused.prologue = core::norm_prologue(core::kRelu);
    fused.half_scale = tail.op.half_scale;
    if (!offer("applied by the max pool", at, *next, {tail.op, pool.op}, {fused})) return;
    steps_.member_at(*next).joined |= crosses(at, *next);
    steps_.rewrite(at, fused, joined(tail.tensors.with({{kY, kNoTensor}}), pool.tensors));
    steps_.erase(*next);
  }

  // Likewise backward: the batch norm's gradient gathers from the pooled one.
  void max_pool_in_norm_gradient(std::size_t at) {
    const Step& pool = steps_[at];
    const auto next = pool.op.kind == OpKind::kMaxPoolGrad ? sole_reader(at, kDx) : std::nullopt;
    if (!next) return;
    const Step& tail = steps_[*next];
    if (!has_sums_to_give(tail.op) || tail.op.activation() != core::gated_relu(Gate::kRecompute) ||
        tail.op.prologue.fork || !are_neighbours(*next, at))
      return;
    Op fused = tail.op;
    fused.prologue.unpool = true;
    fused.shape = pool.op.shape;
    if (!offer("its gradient from the pooled one", *next, at, {pool.op, tail.op}, {fused})) return;
    steps_.member_at(at).joined |= crosses(at, *next);
    steps_.rewrite(*next, fused, joined(tail.tensors.with({{kDy, kNoTensor}}), pool.tensors));
    steps_.erase(at);
  }

 private:
  static constexpr const char* kGateRule = "its gate in the data gradient";
  static constexpr const char* kSumsRule = "its gradient sums in the data gradient";

  bool crosses(std::size_t one, std::size_t other) const {
    return steps_.member_of(one) != steps_.member_of(other);
  }

  // Whether the second step is in the first one's member or the next, so that the audit can take both as one.
  bool are_neighbours(std::size_t first, std::size_t second) const {
    return steps_.member_of(second) - steps_.member_of(first) <= 1;
  }

  // Before the data gradient is rewritten. A projection's sums may cross too, after a gate that has.
  void note_gate(std::size_t data_gradient, std::size_t gate) {
    if (steps_[data_gradient].op.gate() != Gate::kNone || !crosses(data_gradient, gate)) return;
    steps_.relu_with_gradient(steps_[data_gradient].tensors[kDx])->gated_in = steps_.member_of(data_gradient);
  }

  // Between a batch norm's step and another.
  bool offer(const char* rule, std::size_t norm, std::size_t other, std::vector<Op> apart,
             std::vector<Op> fused) const {
    return (reach_ == Reach::kAll || !crosses(norm, other)) &&
           accept_({rule, steps_[norm].layer, steps_.member_of(norm), crosses(norm, other), std::move(apart),
                    std::move(fused)});
  }

  std::optional<std::size_t> sole_reader(std::size_t at, core::Port port) const {
    const std::vector<std::size_t> users = steps_.users(steps_[at].tensors[port], at);
    return users.size() == 1 ? std::optional(users.front()) : std::nullopt;
  }

  // Of one that has no gate yet, if the reader could run at once.
  std::optional<std::size_t> reader_of_data_gradient(std::size_t at) const {
    if (steps_[at].op.kind != OpKind::kDataGrad || steps_[at].op.gate() != Gate::kNone) return std::nullopt;
    const auto reader = sole_reader(at, kDx);
    const TensorId dx = steps_[at].tensors[kDx];
    if (!reader || steps_[*reader].tensors[kDy] != dx || !steps_.could_run_after(*reader, at))
      return std::nullopt;
    // The audit knows of no other gate on a member's dy than a ReLU's.
    return !crosses(at, *reader) || steps_.relu_with_gradient(dx) != nullptr ? reader : std::nullopt;
  }

  // The sums may pay only because the one reader of the norm's gradient can then apply it, as in a stem.
  bool offer_with_reader(std::size_t at, std::size_t from, const Op& fused) const {
    const auto reader = reach_ == Reach::kAll ? sole_reader(from, kDx) : std::nullopt;
    if (!reader || !can_follow_bn_apply(steps_[*reader].op) ||
        steps_[*reader].tensors[kDy] != steps_[from].tensors[kDx])
      return false;
    Op applying = steps_[*reader].op;
    applying.attached.bn_apply = core::Made::kTransient;
    return offer("its gradient sums in the data gradient, which leaves it no pass", from, at,
                 {steps_[at].op, steps_[from].op, steps_[*reader].op}, {fused, applying});
  }

  // What is left of the batch norm's gradient is kBnApply.
  void take_sums(std::size_t at, std::size_t from) {
    const Step conv = steps_[at], tail = steps_[from];
    Op fused = conv.op;
    fused.epilogue.bn_sums = true;
    if (fused.gate() == Gate::kNone) fused.epilogue.activation = tail.op.activation();
    const Op apply{OpKind::kBnApply, tail.op.shape, tail.op.dtype};
    if (offer(kSumsRule, from, at, {conv.op, tail.op}, {fused, apply}) || offer_with_reader(at, from, fused))
      move_gate(at, from, fused, apply);
  }

  // The batch norm's gradient stays whole, without its gate and its fork.
  void take_mask(std::size_t at, std::size_t from) {
    const Step conv = steps_[at], tail = steps_[from];
    Op fused = conv.op, rest = tail.op;
    fused.epilogue.activation = tail.op.activation();
    rest.prologue = {};
    if (accept_({kGateRule,
                 tail.layer,
                 steps_.member_of(from),
                 crosses(at, from),
                 {conv.op, tail.op},
                 {fused, rest}}))
      move_gate(at, from, fused, rest);
  }

  // The data gradient becomes `fused`, and writes the gated gradient. The batch norm's becomes `rest`.
  void move_gate(std::size_t at, std::size_t from, const Op& fused, const Op& rest) {
    const Step conv = steps_[at], tail = steps_[from];
    note_gate(at, from);
    const TensorId gated = tail.op.prologue.fork ? tail.tensors[kDz] : conv.tensors[kDx];
    const Binding made = steps_.rewrite(at, fused, joined(conv.tensors.with({{kDx, gated}}), tail.tensors));
    steps_.rewrite(from, rest, joined(tail.tensors.with({{kDy, gated}}), made));
    steps_.merge(conv.tensors[kDx], gated);
  }

  Rewriter& steps_;
  Reach reach_;
  const Accept& accept_;
};

}  // namespace

void fuse(Lowered& lowered, Reach reach, const Accept& accept) {
  const bool across_members = reach == Reach::kAll;
  Rewriter steps(lowered);
  Rules rules(steps, reach, accept);
  for (std::size_t at = 0; at < steps.size(); ++at) {
    for (const auto rule :
         {&Rules::gate_in_data_gradient, &Rules::sums_in_data_gradient, &Rules::factor_in_gram_gradients,
          &Rules::tail_in_max_pool, &Rules::max_pool_in_norm_gradient}) {
      if (!steps.is_erased(at)) (rules.*rule)(at);
    }
  }
  steps.finish();
  fuse_squeeze_excite(lowered, across_members, accept);
  fuse_sums(lowered, accept);
  fuse_copies(lowered, across_members, accept);
  if (!across_members) return;
  fuse_statistics_of_sums(lowered, accept);
  fuse_pairs(lowered, accept);
  attach_norm_ops(lowered, accept);
}

}  // namespace twinfuse::layers
