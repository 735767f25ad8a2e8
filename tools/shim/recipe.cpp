#include "shim/recipe.hpp"

#include <algorithm>

#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

using enum core::Port;
using core::Gate;
using core::Op;
using core::OpKind;
using core::Port;

constexpr std::int64_t kTypicalCount = 1024;
constexpr double kTypicalEps = 1e-5, kTypicalMomentum = 0.1;

class Translator {
 public:
  Translator(const ConstPack& pack, const Settings& settings) : pack_(pack), settings_(settings) {
    recipe_.program.tensor_bytes.resize(core::kPortCount);
  }

  Recipe take() { return std::move(recipe_); }

  // Ops 0 and 1.
  void convolution(OpKind kind, Port filter, Port output) {
    require({kX, filter, output});
    Op op = on_x(kind);
    read_window(op, filter);
    if (kind == OpKind::kConvForward && (has(kMoment1) || has(kMoment2)))
      op.epilogue.moments = core::Moments::kRaw;
    op.prologue = {.affine = has_relu() || has(kScale) || has(kBias),
                   .activation = core::relu_if(has_relu())};
    // Our own kernels take an f32 scale. Only they fuse a prologue without a ReLU, or with exact statistics.
    const bool mixes = settings_.mode == ShimMode::kAuto || settings_.mode == ShimMode::kCheck;
    op.half_scale = has_relu() && !(mixes && op.convolves_and_sums()) && takes_half_scale(op);
    add(op);
  }

  // Ops 2 and 3.
  void finalize(Mode mode) {
    const bool training = mode == Mode::kTrain;
    require({training ? kMoment1 : kRunningMean, training ? kMoment2 : kRunningVar});
    Op op{.kind = OpKind::kFinalize, .mode = mode, .eps = kTypicalEps};
    op.shape.c = layout_of(pack_, training ? kMoment1 : kRunningMean).extents[3];
    op.half_scale =
        (has(kScale) || has(kBias)) && layout_of(pack_, has(kScale) ? kScale : kBias).dtype == DType::kF16;
    if (op.half_scale) op.dtype = DType::kF16;
    if (training) {
      op.shape.n = kTypicalCount;
      op.prologue.moments = core::Moments::kRaw;
      op.momentum = kTypicalMomentum;
    }
    add(op);
  }

  // Op 5.
  void tail() {
    require({kX, kY});
    Op op = on_x(OpKind::kTail);
    op.epilogue.activation = core::relu_if(has_relu());
    op.half_scale = takes_half_scale(op);
    if (has(kZ)) op.epilogue.residual = core::Residual::kPlain;
    if (has(kZScale) || has(kZBias)) {
      require({kZ}, "to scale or shift it");
      op.epilogue.residual = core::Residual::kScaled;
    }
    if (has(kMask)) op.epilogue.activation = {op.activation().function, Gate::kLegacyWords, 0, true};
    add(op);
  }

  // Op 6. As in cuDNN, the mask counts only beside dz, or if x cannot give the ReLU's input again.
  // Unlike the mask, the recomputed ReLU blocks the gradient at exactly zero.
  void tail_grad() {
    require({kX, kDy});
    Op op = on_x(OpKind::kTailGrad);
    op.prologue.fork = has(kDz);
    if (has_relu()) {
      if (op.prologue.fork) require({kMask}, "for the gradient of a ReLU after a residual");
      op.set_activation(core::gated_relu(op.prologue.fork || (has(kMask) && !has(kBeta)) ? Gate::kLegacyWords
                                                                                         : Gate::kRecompute));
    }
    if (has(kMean) || has(kInvStd)) {
      require({kMean, kInvStd}, "if it is given the other saved statistic");
    } else {
      Op statistics = on_x(OpKind::kStats);
      statistics.epilogue.moments = core::Moments::kCentred;
      add(statistics);
      statistics.kind = OpKind::kFinalize;
      std::swap(statistics.prologue.moments, statistics.epilogue.moments);
      statistics.eps = kTypicalEps;
      add(statistics);
    }
    add(op);
  }

 private:
  // Around a convolution, leaving out the descriptor also turns the scale and bias, or the statistics, off.
  bool has(Port port) const {
    const TensorLabels& labels = labels_of(port);
    const bool optional = pack_.op <= CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD && core::is_per_channel(port);
    return pack_.value(labels.placeholder) != CUDNN_PTR_NULL &&
           (!optional || pack_.descriptors.contains(labels.descriptor));
  }

  void require(std::initializer_list<Port> ports, std::string_view purpose = "") const {
    for (const Port port : ports) {
      if (has(port)) continue;
      bad_param(name(labels_of(port).placeholder), " is CUDNN_PTR_NULL, but ", name(pack_.op),
                " needs that tensor", purpose.empty() ? "" : " ", purpose, ".");
    }
  }

  bool has_relu() const {
    if (!pack_.descriptors.contains(CUDNN_PARAM_ACTIVATION_DESC)) return false;
    const auto mode = std::get<ActivationDescriptor>(pack_.descriptors.at(CUDNN_PARAM_ACTIVATION_DESC)).mode;
    if (mode != CUDNN_ACTIVATION_RELU && mode != CUDNN_ACTIVATION_IDENTITY)
      not_supported("CUDNN_PARAM_ACTIVATION_DESC has mode ", static_cast<int>(mode),
                    "; it must be RELU or IDENTITY.");
    return mode == CUDNN_ACTIVATION_RELU;
  }

  // Otherwise scales are widened to f32, which loses nothing.
  bool takes_half_scale(const Op& op) const {
    const auto fits = [&](Port port) { return !has(port) || layout_of(pack_, port).dtype == DType::kF16; };
    return op.dtype == DType::kF16 && fits(kScale) && fits(kBias) && fits(kZScale) && fits(kZBias);
  }

  Op on_x(OpKind kind) const {
    const Layout x = layout_of(pack_, kX);
    const auto [n, h, w, c] = x.extents;
    return {.kind = kind, .shape = {.n = n, .h = h, .w = w, .c = c}, .dtype = x.dtype};
  }

  const ConvolutionDescriptor& convolution_descriptor() const {
    if (!pack_.descriptors.contains(CUDNN_PARAM_CONV_DESC)) bad_param("CUDNN_PARAM_CONV_DESC is not set.");
    const auto& conv = std::get<ConvolutionDescriptor>(pack_.descriptors.at(CUDNN_PARAM_CONV_DESC));
    if (conv.pads.empty())
      bad_param("CUDNN_PARAM_CONV_DESC was given a descriptor that had been created but not yet set.");
    if (conv.pads.size() != 2)
      not_supported("CUDNN_PARAM_CONV_DESC is ", conv.pads.size(), "-D; it must be 2-D.");
    if (conv.compute_type != CUDNN_DATA_FLOAT && conv.compute_type != CUDNN_DATA_HALF)
      not_supported("CUDNN_PARAM_CONV_DESC has compute type ", static_cast<int>(conv.compute_type),
                    "; it must be FLOAT or HALF.");
    return conv;
  }

  void read_window(Op& op, Port filter) {
    const ConvolutionDescriptor& conv = convolution_descriptor();
    const auto [k, r, s, c] = layout_of(pack_, filter).extents;
    const std::string label = name(labels_of(filter).descriptor);
    core::Geometry& g = op.shape;
    g.k = k;
    g.r = static_cast<int>(r);
    g.s = static_cast<int>(s);
    g.stride_h = conv.strides[0];
    g.stride_w = conv.strides[1];
    g.pad_top = g.pad_bottom = conv.pads[0];
    g.pad_left = g.pad_right = conv.pads[1];
    g.dilation_h = conv.dilations[0];
    g.dilation_w = conv.dilations[1];
    g.groups = conv.groups;
    if (c * g.groups != g.c || k % g.groups != 0) {
      bad_param(label, " has ", k, " filters of ", c, " channels, which does not fit the ", g.c,
                " channels of CUDNN_PARAM_XDESC with a group count of ", g.groups, ".");
    }
    if ((r - 1) * g.dilation_h >= g.h + 2L * g.pad_top || (s - 1) * g.dilation_w >= g.w + 2L * g.pad_left)
      bad_param("The window of ", label, " is larger than the padded image of CUDNN_PARAM_XDESC.");
    op.tf32 = op.dtype == DType::kF32 && settings_.tf32 && conv.math != CUDNN_FMA_MATH;
    flips_ = conv.mode == CUDNN_CONVOLUTION;
  }

  void add(const Op& op) {
    core::Binding tensors;
    for (const core::PortInfo& info : core::ports(op)) {
      tensors[info.port] = static_cast<core::TensorId>(info.port);
      // No later step writes what an earlier one has.
      if (recipe_.program.tensor_bytes[tensors[info.port]] != 0) continue;
      Operand operand{info, has(info.port) ? std::optional(checked_layout(pack_, op, info)) : std::nullopt};
      if (flips_ && operand.given && (info.port == kW || info.port == kDw)) operand.given->flip();
      recipe_.program.tensor_bytes[tensors[info.port]] = info.bytes();
      recipe_.operands.push_back(operand);
    }
    recipe_.program.add(op, tensors, name(pack_.op));
  }

  const ConstPack& pack_;
  const Settings& settings_;
  bool flips_ = false;
  Recipe recipe_;
};

}  // namespace

bool Recipe::finalizes() const {
  return std::ranges::any_of(program.steps,
                             [](const core::Step& step) { return step.op.kind == OpKind::kFinalize; });
}

const Layout* Recipe::given(Port port) const {
  for (const Operand& operand : operands) {
    if (operand.inner.port == port && operand.given) return &*operand.given;
  }
  return nullptr;
}

Recipe translate(const ConstPack& pack, const Settings& settings) {
  Translator translator(pack, settings);
  switch (pack.op) {
    case CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS:
      translator.convolution(OpKind::kConvForward, kW, kY);
      break;
    case CUDNN_FUSED_SCALE_BIAS_ACTIVATION_WGRAD:
      translator.convolution(OpKind::kWeightGrad, kDw, kDy);
      break;
    case CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING:
      translator.finalize(Mode::kTrain);
      break;
    case CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE:
      translator.finalize(Mode::kEval);
      break;
    case CUDNN_FUSED_SCALE_BIAS_ADD_ACTIVATION_GEN_BITMASK:
      translator.tail();
      break;
    case CUDNN_FUSED_DACTIVATION_FORK_DBATCHNORM:
      translator.tail_grad();
      break;
    default:
      not_supported(name(pack.op),
                    " is reserved: cuDNN has no plan for it, and does not say what it computes. ",
                    "Use op 0 and then op 5, or twinfuse's ConvBn in eval mode.");
  }
  return translator.take();
}

}  // namespace twinfuse::shim
