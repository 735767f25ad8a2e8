// One rule: peel off the outermost stage. Each function below peels one kind of stage if the op has it.
#include "ops/decompose.hpp"

#include "ops/group.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

class Peeler {
 public:
  Peeler(const Op& op, const Binding& own, Program& program) : op_(op), own_(own), program_(program) {}

  // From the outside in: the epilogue's stages backwards, then the prologue's, then a core that has parts.
  bool peel() {
    if (op_.kind == OpKind::kBnApply && op_.prologue.excited) return slices();  // Its parts would round.
    return group() || slices() || moments() || saved_for_backward() || convolution_epilogue() ||
           activation() || factor_of_data_gradient() || correction() || spread_addend() ||
           gradient_epilogue() || gradient_sums() || norm_prologue() || unpool() || excitation() ||
           gradient_prologue() || core();
  }

 private:
  // An op of another kind, with default options, on this one's input or on what its epilogue sees.
  Op on_input(OpKind kind) const { return {.kind = kind, .shape = op_.shape.input(), .dtype = op_.dtype}; }
  Op on_result(OpKind kind) const {
    return op_.kind == OpKind::kConvForward ? Op{kind, op_.shape.output(), op_.dtype} : on_input(kind);
  }

  Binding add(const Op& op, const Binding& tensors) { return program_.add(op, tensors); }

  // Runs `op`, with a temporary in place of its result at `port`.
  TensorId temporary(const Op& op, Port port) { return add(op, own_.with({{port, kNoTensor}}))[port]; }

  // An attached op, or else one op of a pair from the other.
  bool group() {
    if (!op_.is_group()) return false;
    std::vector<Member> rest = members(op_);
    if (op_.attached == Attached{}) {
      for (const Member& member : rest) add(member.op, member.pick(own_));
      return true;
    }
    const bool last = op_.attached.finalize;
    const Member peeled = last ? rest.back() : rest.front();
    rest.erase(last ? rest.end() - 1 : rest.begin());
    const Op smaller = without(op_, peeled.role);
    Binding tensors;
    for (auto old = rest.begin(); const Member& member : members(smaller)) {
      for (const auto& [port, place] : member.places) tensors[place] = own_[old->place(port)];
      ++old;
    }
    if (last) add(smaller, tensors);
    add(peeled.op, peeled.pick(own_));
    if (!last) add(smaller, tensors);
    return true;
  }

  // Copies make each slice dense.
  bool slices() {
    Op dense = op_;
    dense.slices = {};
    if (!op_.has_slices() || dense == on_input(OpKind::kCopy)) return false;
    const auto copy = [&](const PortInfo& info, const Slices& slices) {
      const Shape& shape = info.shape;
      return Op{.kind = OpKind::kCopy,
                .shape = {shape[0], shape[1], shape[2], shape[3]},
                .dtype = op_.dtype,
                .slices = slices};
    };
    std::vector<PortInfo> sliced = ports(op_);
    std::erase_if(sliced, [](const PortInfo& info) { return info.slice.pitch == 0; });
    Binding tensors = own_;
    for (const PortInfo& info : sliced)
      tensors[info.port] =
          info.reads() ? add(copy(info, {.x = info.slice}), {{kX, own_[info.port]}})[kY] : kNoTensor;
    tensors = add(dense, tensors);
    for (const PortInfo& info : sliced) {
      if (info.writes())
        add(copy(info, {.y = info.slice}), {{kX, tensors[info.port]}, {kY, own_[info.port]}});
    }
    return true;
  }

  bool moments() {
    if (op_.kind != OpKind::kConvForward || op_.epilogue.moments == Moments::kNone) return false;
    Op rest = op_, stats = on_result(OpKind::kStats);
    stats.epilogue.moments = std::exchange(rest.epilogue.moments, Moments::kNone);
    add(rest, own_);
    add(stats, own_.with({{kX, own_[kY]}}));
    return true;
  }

  // A mask is taken from y. An activation that keeps its input starts from that.
  bool saved_for_backward() {
    const ActivationStage& activation = op_.epilogue.activation;
    const bool writes_y = own_[kY] != kNoTensor && op_.kind != OpKind::kActivationMask;
    if (!writes_y || activation.gate == Gate::kNone || activation.passes_zero) return false;
    Op rest = op_, last = on_result(activation.has_mask() ? OpKind::kActivationMask : OpKind::kCopy);
    if (activation.has_mask()) {
      last.epilogue.activation = std::exchange(rest.epilogue.activation, activation.with(Gate::kNone));
      add(rest, own_);
      add(last, own_);
    } else {
      last.epilogue.activation = std::exchange(rest.epilogue.activation, {}).with(Gate::kNone);
      add(rest, own_.with({{kY, own_[kU]}}));
      add(last, own_.with({{kX, own_[kU]}}));
    }
    return true;
  }

  // It goes as a whole, since each part would round.
  bool convolution_epilogue() {
    if (op_.kind != OpKind::kConvForward || op_.epilogue == Epilogue{}) return false;
    const Affine affine = op_.epilogue.affine;
    Op rest = on_result(affine == Affine::kNone   ? OpKind::kCopy
                        : affine == Affine::kBias ? OpKind::kBias
                                                  : OpKind::kTail);
    rest.epilogue = op_.epilogue;
    rest.epilogue.affine = Affine::kNone;
    add(rest, own_.with({{kX, temporary(op_.bare(), kY)}}));
    return true;
  }

  // With all that follows it. A ReLU stays where it is, since every API has that one in its fused ops.
  bool activation() {
    const Epilogue& epilogue = op_.epilogue;
    const bool forward = op_.kind == OpKind::kTail || op_.kind == OpKind::kBias;
    if (!forward || (epilogue.activation.is_relu_or_none() && !epilogue.activates_first)) return false;
    Op rest = op_, last = on_input(OpKind::kCopy);
    if (epilogue.activates_first) {
      rest.epilogue = {.activation = epilogue.activation};
      last.epilogue = {.factor = epilogue.factor, .residual = epilogue.residual};
    } else {
      last.epilogue.activation = std::exchange(rest.epilogue.activation, {});
    }
    add(last, own_.with({{kX, temporary(rest, kY)}}));
    return true;
  }

  // It comes off first, since the other stages leave the bare convolution. kProducts keeps its factor: its
  // results are too exact for a product that is rounded.
  bool factor_of_data_gradient() {
    if (op_.kind != OpKind::kDataGrad || op_.prologue.factor == Factor::kNone) return false;
    Op first{OpKind::kActivationGrad, op_.shape.output(), op_.dtype}, rest = op_;
    first.epilogue.factor = std::exchange(rest.prologue.factor, Factor::kNone);
    add(rest, own_.with({{kDy, temporary(first, kDx)}}));
    return true;
  }

  // The correction goes into dx first, and the rest adds to it there.
  bool correction() {
    if (!op_.epilogue.corrected) return false;
    Op first{OpKind::kConvForward, op_.shape, op_.dtype, op_.tf32}, rest = op_;
    first.shape.k = op_.shape.c;
    first.epilogue.affine = Affine::kScaleBias;
    rest.epilogue.corrected = false;
    rest.epilogue.accumulate = true;
    add(first, own_.with({{kX, own_[kZ]}, {kW, own_[kCorrection]}, {kY, own_[kDx]}}));
    add(rest, own_);
    return true;
  }

  // Likewise z, with zeros between its pixels.
  bool spread_addend() {
    if (op_.epilogue.spread == 0) return false;
    Op rest = op_;
    rest.epilogue.spread = 0;
    rest.epilogue.accumulate = true;
    add({OpKind::kResampleGrad, op_.spreading(), op_.dtype}, {{kDy, own_[kZ]}, {kDx, own_[kDx]}});
    add(rest, own_);
    return true;
  }

  bool gradient_epilogue() {
    if ((op_.kind != OpKind::kDataGrad && op_.kind != OpKind::kBnApply) || op_.epilogue == Epilogue{})
      return false;
    const TensorId plain = temporary(op_.bare(), kDx);
    Op rest = on_input(OpKind::kActivationGrad);
    rest.epilogue = op_.epilogue;
    if (op_.gate() == Gate::kNone) {
      add(on_input(OpKind::kAdd), {{kX, plain}, {kY, own_[kDx]}});
    } else {
      add(rest, own_.with({{kDy, plain}}));
    }
    return true;
  }

  // Only kActivationGrad with sums can recompute a gate and accumulate as well, so that one stays whole.
  bool gradient_sums() {
    const Epilogue& epilogue = op_.epilogue;
    if (!epilogue.bn_sums || (epilogue.accumulate && op_.gate() == Gate::kRecompute)) return false;
    Op rest = op_;
    rest.epilogue.bn_sums = false;
    add(rest, own_);
    add(on_input(OpKind::kBnSums), own_.with({{kDy, own_[kDx]}}));
    return true;
  }

  // A sum over pixels keeps any other activation than a ReLU. Its result is too exact for a tail whose own
  // parts round before the activation.
  bool norm_prologue() {
    const bool sums = op_.kind == OpKind::kAvgPool || op_.kind == OpKind::kFactorGrad;
    if (!op_.prologue.affine || (sums && !op_.prologue.activation.is_relu_or_none())) return false;
    Op tail = on_input(OpKind::kTail), rest = op_;
    tail.epilogue.activation = std::exchange(rest.prologue.activation, {});
    tail.half_scale = std::exchange(rest.half_scale, false);
    rest.prologue.affine = false;
    add(rest, own_.with({{kX, temporary(tail, kY)}}));
    return true;
  }

  bool unpool() {
    if (!op_.prologue.unpool) return false;
    Op rest = op_;
    rest.prologue.unpool = false;
    rest.shape = op_.shape.input();
    add(rest, own_.with({{kDy, temporary({OpKind::kMaxPoolGrad, op_.shape, op_.dtype}, kDx)}}));
    return true;
  }

  bool excitation() {
    if (!op_.prologue.excited) return false;
    Op product = on_input(OpKind::kActivationGrad), rest = op_;
    product.epilogue.factor = Factor::kImageChannel;
    rest.prologue.excited = false;
    const TensorId sum = temporary(product, kDx);
    add(on_input(OpKind::kAdd),
        {{kX, add(on_input(OpKind::kAvgPoolGrad), {{kDy, own_[kZ]}})[kDx]}, {kY, sum}});
    add(rest, own_.with({{kDy, sum}}));
    return true;
  }

  // The gate together with the fork, or else the fork, or else the factor.
  bool gradient_prologue() {
    if (op_.family() != Family::kNormGradient || op_.prologue == Prologue{}) return false;
    Op first = on_input(OpKind::kActivationGrad), rest = op_;
    rest.prologue = {.factor = op_.prologue.factor};
    if (op_.gate() != Gate::kNone) {
      first.epilogue.activation = op_.prologue.activation;
      add(rest, own_.with({{kDy, add(first, own_.with({{kDx, own_[kDz]}}))[kDx]}}));
    } else if (op_.prologue.fork) {
      add(on_input(OpKind::kCopy), {{kX, own_[kDy]}, {kY, own_[kDz]}});
      add(rest, own_);
    } else {
      first.epilogue.factor = std::exchange(rest.prologue.factor, Factor::kNone);
      add(rest, own_.with({{kDy, temporary(first, kDx)}}));
    }
    return true;
  }

  bool core() {
    if (op_.kind == OpKind::kNorm) {
      Op stats = on_input(OpKind::kStats), finalize = on_input(OpKind::kFinalize),
         tail = on_input(OpKind::kTail);
      stats.epilogue.moments = finalize.prologue.moments = Moments::kCentred;
      finalize.eps = op_.eps;
      finalize.momentum = op_.momentum;
      tail.epilogue = op_.epilogue;
      add(tail, add(finalize, add(stats, own_)));
    } else if (op_.kind == OpKind::kTailGrad && op_.mode == Mode::kTrain) {
      add(on_input(OpKind::kBnApply), add(on_input(OpKind::kBnSums), own_));
    } else if (op_.kind == OpKind::kMaxPool && op_.mode != Mode::kEval) {
      Op values = op_;
      values.mode = Mode::kEval;
      add(values, own_);
      add({OpKind::kPoolArgmax, op_.shape, op_.dtype}, own_);
    }
    return !program_.steps.empty();
  }

  const Op& op_;
  const Binding& own_;
  Program& program_;
};

}  // namespace

std::optional<Program> decompose(const Op& op) {
  Program program;
  program.tensor_bytes.resize(kPortCount);
  Binding own;
  for (const PortInfo& info : ports(op)) {
    own[info.port] = static_cast<TensorId>(info.port);
    program.tensor_bytes[own[info.port]] = info.bytes();
  }
  if (!Peeler(op, own, program).peel()) return std::nullopt;
  return program;
}

}  // namespace twinfuse::core
