// ConvBn, BatchNorm and both residual blocks: a chain of conv + batch norm units, and a shortcut.
#include "base/numeric.hpp"
#include "base/text.hpp"
#include "passes/lowering.hpp"

namespace twinfuse::layers {
namespace {

using core::Binding;
using core::Gate;
using core::Moments;
using core::Op;
using core::OpKind;
using core::Residual;
using enum core::Port;

// A tensor, and the scale, bias and ReLU that are still to be applied to it if it is `folded`.
struct Input {
  Binding tensors;
  Shape shape;
  bool folded = false;
  bool half_scale = false;
};

// One unit, as its forward pass left it.
struct Stage {
  const core::Unit* unit;
  Form form;
  Op conv;  // With the prologue, without statistics.
  Binding conv_tensors;
  Binding bn;  // Here x is the convolution's output, which an epilogue leaves unbound.
  bool half_scale = false;
  Binding gram = {};  // What Form::kGram keeps of kGramMoments.
};

class BlockWriter {
 public:
  BlockWriter(Site site, Schedule schedule) : site_(std::move(site)), schedule_(std::move(schedule)) {}

  void forward(TensorId x, TensorId z, TensorId y) {
    const core::LayerSpec& layer = site_.layer;
    const Input block_input{{{kX, x}}, site_.input};
    Input input = block_input;
    for (std::size_t i = 0; i < layer.units.size(); ++i) {
      Stage& stage = stages_.emplace_back(begin(layer.units[i], schedule_.form(i), input));
      if (i + 1 == layer.units.size()) break;
      const Shape shape = stage.conv.shape.output().input_shape();
      if (stage.form == Form::kFolded) {
        input = {stage.bn, shape, true, stage.half_scale};
      } else {
        const Op tail{
            .relu = true, .gate = saved(inner_gate()), .pivoted = schedule_.form(i + 1) == Form::kGram};
        const TensorId activated = finish(stage, tail, {});
        input = {{{kX, activated}, {kPivot, stage.bn[kPivot]}}, shape};
      }
      add_decider(stage, inner_gate());
    }

    Stage& last = stages_.back();
    Op tail{.relu = layer.relu, .gate = saved(last_gate())};
    if (layer.identity || layer.residual || layer.projection) tail.residual = Residual::kPlain;
    Binding ends{{kZ, layer.identity ? x : z}, {kY, y}};
    if (layer.projection) {
      Stage& projection = projection_.emplace(
          begin(*layer.projection, last.form == Form::kGram ? Form::kCentred : last.form, block_input));
      if (last.form == Form::kNorm || last.form == Form::kEpilogue) {
        ends[kZ] = finish(projection, {}, {});
      } else {
        tail.residual = Residual::kScaled;
        ends = ends.with(
            {{kZ, projection.bn[kX]}, {kZScale, projection.bn[kScale]}, {kZBias, projection.bn[kBias]}});
      }
    }
    finish(last, tail, ends);
    if (layer.relu) add_decider(last, last_gate());
    for (const Stage& stage : stages_) add_conv_bias_to_running_mean(stage);
    if (projection_) add_conv_bias_to_running_mean(*projection_);
  }

  void backward(const Gradients& g) const {
    const core::LayerSpec& layer = site_.layer;
    // An identity's gradient goes straight into dx, and the first convolution adds to it there.
    const bool fork = layer.identity ? g.dx != kNoTensor : layer.residual || layer.projection;
    const bool alone = !stages_.back().unit->has_conv();
    const Binding ends{{kDy, g.dy}, {kDz, layer.identity ? g.dx : g.dz}, {kDx, alone ? g.dx : kNoTensor}};
    const Binding last = stages_.back().form == Form::kGram
                             ? gate_only(stages_.back(), ends)
                             : bn_backward(stages_.back(), last_gate(), fork, ends);
    if (alone) return;

    TensorId dy = last[kDx];
    for (std::size_t i = stages_.size() - 1; i > 0; --i) {
      const Binding sources =
          stages_[i].form == Form::kGram ? gram_gradients(stages_[i], dy) : weight_gradient(stages_[i], dy);
      dy = through_inner_bn(stages_[i], stages_[i - 1], schedule_.sums_in_data_grad(i - 1), sources);
    }
    // Of two data gradients into dx, the one that adds should have no stride, as that is what fuses well.
    const bool projection_first = projection_ && stages_.front().conv.shape.is_pointwise();
    if (!projection_first) conv_backward(stages_.front(), dy, g.dx, layer.identity);
    if (projection_) {
      conv_backward(*projection_, bn_backward(*projection_, Gate::kNone, false, {{kDy, last[kDz]}})[kDx],
                    g.dx, !projection_first);
    }
    if (projection_first) conv_backward(stages_.front(), dy, g.dx, true);
  }

 private:
  Gate inner_gate() const {
    return site_.settings.plain && site_.settings.backward ? Gate::kBits : Gate::kRecompute;
  }
  Gate last_gate() const {
    return schedule_.last_gate() == Gate::kRecompute ? inner_gate() : schedule_.last_gate();
  }
  // What a tail writes for that gate.
  static Gate saved(Gate gate) { return gate == Gate::kRecompute ? Gate::kNone : gate; }

  void add_decider(const Stage& stage, Gate gate) const {
    site_.deciders.push_back({{.kind = OpKind::kReluGrad,
                               .shape = stage.conv.shape.output(),
                               .dtype = stage.conv.dtype,
                               .gate = stage.form == Form::kEpilogue ? Gate::kNone : gate},
                              stage.bn});
  }

  bool synchronizes(const Stage& stage) const {
    return site_.settings.synchronized && stage.unit->bn.mode == Mode::kTrain;
  }

  Binding add_conv(const Stage& stage, const Op& op, const Binding& tensors) const {
    return site_.program.add(op, tensors, core::join_path(site_.path, stage.unit->conv_name));
  }
  // Fills in the op's kind, shape and type.
  Binding add_bn(const Stage& stage, OpKind kind, Op op, const Binding& tensors) const {
    op.kind = kind;
    op.shape = stage.conv.shape.output();
    op.dtype = site_.settings.dtype;
    return site_.program.add(op, tensors, core::join_path(site_.path, stage.unit->bn_name));
  }

  // For an op on one value a channel.
  Binding add_per_channel(const Stage& stage, Op op, const Binding& tensors) const {
    op.shape = {.c = stage.conv.shape.k};
    op.dtype = stage.conv.stat_dtype();
    return add_conv(stage, op, tensors);
  }

  // A conv bias only moves the batch norm's mean, so it is never added to the activations. With running
  // statistics it is taken off their mean.
  TensorId mean_less_conv_bias(const Stage& stage) const {
    const TensorId bias = site_.parameter(stage.unit->conv_name + ".bias");
    return add_per_channel(stage, {.kind = OpKind::kBias, .alpha1 = -1},
                           {{kX, bias}, {kBeta, stage.bn[kRunningMean]}})[kY];
  }

  // In training it shows in the running mean alone, once the batch's own mean is in there. An exchange adds
  // it by itself, as it alone knows whether there was a batch.
  void add_conv_bias_to_running_mean(const Stage& stage) const {
    if (!stage.unit->conv_bias || stage.unit->bn.mode != Mode::kTrain || synchronizes(stage)) return;
    add_per_channel(stage, {.kind = OpKind::kAdd, .alpha1 = stage.unit->bn.momentum},
                    {{kX, site_.parameter(stage.unit->conv_name + ".bias")}, {kY, stage.bn[kRunningMean]}});
  }

  // dbeta times the folded scale when frozen; times zero in training, which still passes on a NaN.
  void conv_bias_gradient(const Stage& stage) const {
    if (!stage.unit->conv_bias) return;
    const Binding tensors = with_bn_gradients(stage);
    const Op frozen{.kind = OpKind::kTailGrad, .mode = Mode::kFrozen},
        training{.kind = OpKind::kReluGrad, .alpha1 = 0};
    add_per_channel(
        stage, stage.unit->bn.mode == Mode::kTrain ? training : frozen,
        tensors.with({{kDy, tensors[kDBeta]}, {kDx, site_.gradient(stage.unit->conv_name + ".bias")}}));
  }

  // The convolution, and the batch norm as far as its scale and bias.
  Stage begin(const core::Unit& unit, Form form, const Input& input) const {
    const DType dtype = site_.settings.dtype;
    const bool training = unit.bn.mode == Mode::kTrain;
    const bool raw = core::is_16_bit(dtype) && form != Form::kCentred && !site_.settings.mixed;
    Moments moments = raw ? Moments::kRaw : Moments::kCentred;
    if (!training || form == Form::kNorm) moments = Moments::kNone;

    Stage stage{&unit,
                form,
                {OpKind::kConvForward, core::place(unit.conv, input.shape, site_.path), dtype,
                 site_.settings.tf32, input.folded, input.half_scale}};
    stage.half_scale =
        training && raw && dtype == DType::kF16 && (form == Form::kHalfScale || form == Form::kFolded);
    const auto bn = [&](const char* name) { return site_.parameter(core::join_path(unit.bn_name, name)); };
    stage.bn = {{kGamma, bn("weight")},
                {kBeta, bn("bias")},
                {kRunningMean, bn("running_mean")},
                {kRunningVar, bn("running_var")}};
    if (unit.has_conv()) {
      stage.conv_tensors = {{kX, input.tensors[kX]},
                            {kScale, input.tensors[kScale]},
                            {kBias, input.tensors[kBias]},
                            {kW, site_.parameter(unit.conv_name + ".weight")}};
    } else {
      stage.bn[kX] = input.tensors[kX];
      if (moments != Moments::kNone) stage.bn = add_bn(stage, OpKind::kStats, {.moments = moments}, stage.bn);
    }
    if (form == Form::kGram) {
      take_gram_moments(stage, input);
    } else if (unit.has_conv() && form != Form::kEpilogue) {
      Op conv = stage.conv;
      conv.moments = moments;
      const Binding made = add_conv(stage, conv, stage.conv_tensors);
      stage.bn = stage.bn.with({{kX, made[kY]}, {kMoment1, made[kMoment1]}, {kMoment2, made[kMoment2]}});
    }
    if (unit.conv_bias && !training) stage.bn[kRunningMean] = mean_less_conv_bias(stage);
    if (form == Form::kNorm) return stage;
    const bool adds_bias = synchronizes(stage) && unit.conv_bias;
    if (adds_bias) stage.bn[kShift] = site_.parameter(unit.conv_name + ".bias");
    const Op finalize{.half_scale = stage.half_scale,
                      .moments = moments,
                      .mode = unit.bn.mode,
                      .add = adds_bias,
                      .eps = unit.bn.eps,
                      .momentum = training ? unit.bn.momentum : 0,
                      .pivoted = form == Form::kGram};
    stage.bn =
        add_bn(stage, synchronizes(stage) ? OpKind::kSyncFinalize : OpKind::kFinalize, finalize, stage.bn);
    return stage;
  }

  Binding add_gram(const Stage& stage, OpKind kind, const Binding& tensors) const {
    const Moments moments = kind == OpKind::kGramMoments ? Moments::kCentred : Moments::kNone;
    return add_conv(stage,
                    {.kind = kind, .shape = stage.conv.shape, .dtype = stage.conv.dtype, .moments = moments},
                    tensors);
  }

  // The moments of the convolution's output, before it runs.
  void take_gram_moments(Stage& stage, const Input& input) const {
    Op gram{.kind = OpKind::kProducts, .shape = stage.conv.shape, .dtype = stage.conv.dtype, .gram = true};
    gram.shape.k = gram.shape.c;
    const Binding products = add_conv(stage, gram, stage.conv_tensors);
    const Binding made =
        add_gram(stage, OpKind::kGramMoments, products.with({{kPivot, input.tensors[kPivot]}}));
    stage.gram = {{kW, made[kW]}, {kSums, made[kSums]}, {kWCov, made[kWCov]}};
    stage.bn =
        stage.bn.with({{kMoment1, made[kMoment1]}, {kMoment2, made[kMoment2]}, {kShift, made[kShift]}});
  }

  // Writes the normalized tensor out, with the options of `tail` and the z and y of `ends`.
  TensorId finish(Stage& stage, Op tail, const Binding& ends) const {
    if (stage.form == Form::kEpilogue || stage.form == Form::kGram) {
      Op conv = stage.conv;
      if (stage.form == Form::kGram) conv.gate = tail.gate;
      conv.epilogue = core::Epilogue::kScaleBias;
      conv.residual = tail.residual;
      conv.relu = tail.relu;
      const Binding made = add_conv(stage, conv,
                                    ends.with({{kX, stage.conv_tensors[kX]},
                                               {kW, stage.conv_tensors[kW]},
                                               {kScale, stage.bn[kScale]},
                                               {kBias, stage.bn[kBias]}}));
      stage.bn[kMask] = made[kMask];
      return stage.bn[kY] = made[kY];
    }
    const bool norm = stage.form == Form::kNorm;
    tail.half_scale = stage.half_scale;
    tail.eps = norm ? stage.unit->bn.eps : 0;
    tail.momentum = norm ? stage.unit->bn.momentum : 0;
    stage.bn = add_bn(
        stage, norm ? OpKind::kNorm : OpKind::kTail, tail,
        stage.bn.with({{kZ, ends[kZ]}, {kZScale, ends[kZScale]}, {kZBias, ends[kZBias]}, {kY, ends[kY]}}));
    return stage.bn[kY];
  }

  Binding with_bn_gradients(const Stage& stage) const {
    const auto gradient = [&](const char* name) {
      return site_.gradient(core::join_path(stage.unit->bn_name, name));
    };
    return stage.bn.with({{kDGamma, gradient("weight")}, {kDBeta, gradient("bias")}});
  }

  // `ends` has dy, and dx and dz where they have a place already.
  Binding bn_backward(const Stage& stage, Gate gate, bool fork, const Binding& ends) const {
    Binding tensors = with_bn_gradients(stage).with({{kDy, ends[kDy]}, {kDx, ends[kDx]}, {kDz, ends[kDz]}});
    if (stage.form == Form::kEpilogue && gate != Gate::kNone) {
      gate = Gate::kBits;
      tensors = add_bn(stage, OpKind::kReluMask, {.gate = gate}, tensors);
    }
    const Mode mode = stage.unit->bn.mode;
    const bool only_sums = !stage.unit->has_conv() && ends[kDx] == kNoTensor && !fork;
    if (synchronizes(stage) && !only_sums) return synchronized_backward(stage, gate, fork, tensors);
    // When frozen, the sums are steps of their own, so that they are skipped if their gradients are not
    // wanted.
    if (mode == Mode::kTrain ? only_sums : site_.settings.frozen_bn_gradients || stage.unit->conv_bias) {
      if (stage.form == Form::kEpilogue) tensors[kX] = add_conv(stage, stage.conv, stage.conv_tensors)[kY];
      add_bn(stage, OpKind::kBnSums, {.mode = Mode::kFrozen, .gate = gate}, tensors);
    }
    return only_sums ? tensors
                     : add_bn(stage, OpKind::kTailGrad, {.mode = mode, .gate = gate, .fork = fork}, tensors);
  }

  // kTailGrad in three steps: the gate and this rank's sums, the exchange, and dx.
  Binding synchronized_backward(const Stage& stage, Gate gate, bool fork, Binding tensors) const {
    const bool gates = gate != Gate::kNone;
    if (gates || fork) {
      const Binding ends = tensors.with({{kDx, fork ? tensors[kDz] : kNoTensor}});
      tensors[kDz] = add_bn(stage, OpKind::kReluGrad, {.gate = gate, .bn_sums = gates}, ends)[kDx];
    }
    if (gates) tensors[kDy] = tensors[kDz];
    if (!gates) add_bn(stage, OpKind::kBnSums, {.mode = Mode::kFrozen}, tensors);
    return apply_sums(stage, tensors);
  }

  // dx from the gated gradient in dy, once its sums are taken.
  Binding apply_sums(const Stage& stage, Binding tensors) const {
    if (synchronizes(stage)) {
      tensors = add_bn(stage, OpKind::kSyncCoefficients, {},
                       tensors.with({{kCoefDy, kNoTensor}, {kCoefX, kNoTensor}, {kCoefBias, kNoTensor}}));
    }
    return add_bn(stage, OpKind::kBnApply, {}, tensors);
  }

  // The Gram form's gradient passes the ReLU alone, and is then both dz and what its convolution takes as dy.
  Binding gate_only(const Stage& stage, const Binding& ends) const {
    const Binding made = add_bn(stage, OpKind::kReluGrad, {.gate = Gate::kBits},
                                {{kDy, ends[kDy]}, {kMask, stage.bn[kMask]}, {kDx, ends[kDz]}});
    return made.with({{kDz, made[kDx]}});
  }

  // The gradients of the convolution's weight and of its batch norm's. Like weight_gradient, it returns what
  // the data gradient reads.
  Binding gram_gradients(const Stage& stage, TensorId gated) const {
    const Binding bn = with_bn_gradients(stage);
    const Binding products =
        add_gram(stage, OpKind::kProducts, {{kX, stage.conv_tensors[kX]}, {kDy, gated}, {kSums, bn[kDBeta]}});
    conv_bias_gradient(stage);
    const Binding weights =
        add_gram(stage, OpKind::kGramWeights,
                 stage.gram.with({{kProducts, products[kProducts]},
                                  {kGamma, bn[kGamma]},
                                  {kInvStd, bn[kInvStd]},
                                  {kDBeta, bn[kDBeta]},
                                  {kDGamma, bn[kDGamma]},
                                  {kDw, site_.gradient(stage.unit->conv_name + ".weight")}}));
    return add_gram(stage, OpKind::kGramCorrection, weights)
        .with({{kW, weights[kScaledW]}, {kDy, gated}, {kZ, stage.conv_tensors[kX]}});
  }

  Binding weight_gradient(const Stage& stage, TensorId dy) const {
    conv_bias_gradient(stage);
    Op op = stage.conv;
    op.kind = OpKind::kWeightGrad;
    add_conv(stage, op,
             stage.conv_tensors.with({{kDy, dy}, {kDw, site_.gradient(stage.unit->conv_name + ".weight")}}));
    return {{kW, stage.conv_tensors[kW]}, {kDy, dy}};
  }

  static Op data_gradient(const Stage& stage) {
    return {OpKind::kDataGrad, stage.conv.shape, stage.conv.dtype, stage.conv.tf32};
  }

  void conv_backward(const Stage& stage, TensorId dy, TensorId dx, bool add) const {
    const Binding sources = weight_gradient(stage, dy);
    Op op = data_gradient(stage);
    op.add = add;
    if (dx != kNoTensor) add_conv(stage, op, sources.with({{kDx, dx}}));
  }

  // From the gradient of `stage`'s convolution output to that of `before`'s.
  TensorId through_inner_bn(const Stage& stage, const Stage& before, bool fused,
                            const Binding& sources) const {
    Op op = data_gradient(stage);
    op.bn_sums = fused;
    op.gate = fused ? Gate::kRecompute : Gate::kNone;
    op.corrected = stage.form == Form::kGram;
    Binding tensors = with_bn_gradients(before);
    for (const core::Port port : {kW, kDy, kZ, kCorrection, kScale, kBias}) tensors[port] = sources[port];
    const Binding made = add_conv(stage, op, tensors);
    if (!fused) return bn_backward(before, inner_gate(), false, {{kDy, made[kDx]}})[kDx];
    return apply_sums(before, made.with({{kDy, made[kDx]}, {kDx, kNoTensor}}))[kDx];
  }

  Site site_;
  Schedule schedule_;
  std::vector<Stage> stages_;
  std::optional<Stage> projection_;
};

}  // namespace

Backward write_block(const Site& site, const Schedule& schedule, TensorId x, TensorId z, TensorId y) {
  BlockWriter writer(site, schedule);
  writer.forward(x, z, y);
  return [writer = std::move(writer)](const Gradients& gradients) { writer.backward(gradients); };
}

}  // namespace twinfuse::layers
