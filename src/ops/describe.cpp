// Ops and ports as text.
#include <array>

#include "base/text.hpp"
#include "ops/group.hpp"
#include "ops/op_name.hpp"

namespace twinfuse::core {
namespace {

std::string window_text(const Geometry& g) {
  const auto pair = [](int h, int w) { return h == w ? text(h) : text(h, ",", w); };
  std::string out = text(" k=", g.k, " r=", g.r, g.s == g.r ? "" : text(" s=", g.s));
  out += " stride=" + pair(g.stride_h, g.stride_w) + text(" pad=", g.pad_top);
  if (g.pad_bottom != g.pad_top || g.pad_left != g.pad_top || g.pad_right != g.pad_top) {
    out += text(",", g.pad_bottom, ",", g.pad_left, ",", g.pad_right);
  }
  if (g.dilation_h != 1 || g.dilation_w != 1) out += " dilation=" + pair(g.dilation_h, g.dilation_w);
  if (g.groups != 1) out += text(" groups=", g.groups);
  return out;
}

template <class Enum>
const char* pick(Enum value, std::initializer_list<const char*> words) {
  return std::vector(words).at(static_cast<std::size_t>(value));
}

// The stages and the core in the order in which they run, joined by '+'.
std::string stages_text(const Op& op) {
  const Prologue& before = op.prologue;
  const Epilogue& after = op.epilogue;
  const ActivationStage activation = op.activation();
  const bool is_activation = op.kind == OpKind::kActivationMask || op.kind == OpKind::kActivationGrad;
  const bool forward = !is_activation && op.kind != OpKind::kDataGrad && op.kind != OpKind::kPlaneSums;
  const std::string applied =
      forward && after.activation.present() ? text("+", name(after.activation.function)) : "";
  return text(before.affine ? "prologue+" : "", before.unpool ? "max_pool_grad+" : "",
              before.excited ? "excite_grad+" : "", op.gram ? "gram_" : "",
              is_activation ? text(activation.present() ? name(activation.function) : "copy", "_") : "",
              name(op.kind), after.corrected ? "+correction" : "",
              after.accumulate || after.spread > 0 || (before.shifted && op.is_exchange()) ? "+add" : "",
              after.bn_sums ? "+bn_sums" : "", pick(after.affine, {"", "+bias", "+scale+bias"}),
              after.activates_first ? applied : "",
              op.factor() != Factor::kNone && op.kind != OpKind::kFactorGrad ? "+multiply" : "",
              pick(after.residual, {"", "+add", "+scaled_add"}), after.activates_first ? "" : applied,
              op.kind == OpKind::kConvForward && after.moments != Moments::kNone ? "+stats" : "",
              before.fork ? "+fork" : "", after.relative ? "+relative" : "",
              after.pivoted || (before.shifted && !op.is_exchange()) ? "+pivot" : "");
}

std::string activation_text(const Op& op) {
  const ActivationStage own = op.activation();
  const ActivationStage& shown = own.present() ? own : op.prologue.activation;
  const bool usual = shown.function == Activation::kRelu || (!shown.present() && !op.prologue.affine);
  const bool twice = own.present() && op.prologue.affine;
  return text(usual ? "" : text(" act=", name(shown.function)),
              shown.function == Activation::kLeakyRelu ? " slope=" + shortest(shown.leak) : "",
              twice ? text(" prologue=", name(op.prologue.activation.function), ",",
                           shortest(op.prologue.activation.leak))
                    : "",
              pick(own.gate, {"", " gate=recompute", " gate=bits", " gate=legacy_words", " gate=input"}),
              own.passes_zero ? " zero=passes" : "");
}

std::string slices_text(const Op& op) {
  std::string out;
  for (const Port port : {Port::kX, Port::kZ, Port::kY, Port::kDy, Port::kDx}) {
    const Slice& slice = *slice_at(op.slices, port);
    if (slice.pitch != 0) out += text(" ", name(port), "_from=", slice.first, "/", slice.pitch);
  }
  return out;
}

std::string options_text(const Op& op) {
  const Geometry& g = op.shape;
  const bool window =
      op.is_convolution() || op.is_gram() || op.prologue.unpool || op.family() == Family::kWindow;
  const auto number = [](const char* key, double value, double usual) {
    return value != usual ? key + shortest(value) : "";
  };
  return text(
      " n=", g.n, " c=", g.c, " h=", g.h, " w=", g.w, window ? window_text(g) : "",
      op.kind == OpKind::kShuffle ? text(" groups=", g.groups) : "", " dtype=", to_string(op.dtype),
      op.tf32 ? " tf32=1" : "", op.half_scale ? " scale=f16" : "",
      pick(op.moments(), {"", " moments=centred", " moments=raw"}),
      pick(op.mode, {"", " mode=frozen", " mode=eval"}), activation_text(op),
      pick(op.factor(), {"", " factor=channel", " factor=image", " factor=image_channel", " factor=element"}),
      pick(op.resampling, {"", " method=mean", " method=mean_inside", " method=nearest", " method=bilinear",
                           " method=bilinear_corners"}),
      number(" eps=", op.eps, 0), number(" momentum=", op.momentum, 0),
      number(" alpha1=", op.epilogue.alpha, 1), number(" alpha2=", op.epilogue.residual_alpha, 1),
      number(" spread=", op.epilogue.spread, 0), slices_text(op));
}

}  // namespace

std::string_view name(OpKind kind) {
  switch (kind) {
    case OpKind::kConvForward:
      return "conv_forward";
    case OpKind::kWeightGrad:
      return "weight_grad";
    case OpKind::kProducts:
      return "products";
    case OpKind::kDataGrad:
      return "data_grad";
    case OpKind::kStats:
      return "stats";
    case OpKind::kFinalize:
      return "finalize";
    case OpKind::kTail:
      return "tail";
    case OpKind::kBias:
      return "bias";
    case OpKind::kCopy:
      return "copy";
    case OpKind::kNorm:
      return "norm";
    case OpKind::kAdd:
      return "add";
    case OpKind::kFill:
      return "fill";
    case OpKind::kActivationMask:
      return "mask";
    case OpKind::kActivationGrad:
      return "grad";
    case OpKind::kTailGrad:
      return "tail_grad";
    case OpKind::kBnSums:
      return "bn_sums";
    case OpKind::kBnApply:
      return "bn_apply";
    case OpKind::kBiasGrad:
      return "bias_grad";
    case OpKind::kFactorGrad:
      return "factor_grad";
    case OpKind::kPlaneSums:
      return "plane_sums";
    case OpKind::kExcitedSums:
      return "excited_sums";
    case OpKind::kMaxPool:
      return "max_pool";
    case OpKind::kPoolArgmax:
      return "pool_argmax";
    case OpKind::kMaxPoolGrad:
      return "max_pool_grad";
    case OpKind::kAvgPool:
      return "avg_pool";
    case OpKind::kAvgPoolGrad:
      return "avg_pool_grad";
    case OpKind::kResample:
      return "resample";
    case OpKind::kResampleGrad:
      return "resample_grad";
    case OpKind::kShuffle:
      return "shuffle";
    case OpKind::kSyncFinalize:
      return "sync_finalize";
    case OpKind::kSyncCoefficients:
      return "sync_coefficients";
    case OpKind::kGramMoments:
      return "gram_moments";
    case OpKind::kGramWeights:
      return "gram_weights";
    case OpKind::kGramCorrection:
      return "gram_correction";
    case OpKind::kLayerNorm:
      return "layer_norm";
    case OpKind::kLayerNormGrad:
      return "layer_norm_grad";
  }
  return "unknown";
}

std::string_view name(Port port) {
  static constexpr std::array kNames{
      "x",         "z",          "y",       "dy",     "dx",      "dz",           "u",           "w",
      "scaled_w",  "correction", "dw",      "factor", "dfactor", "scale",        "bias",        "z_scale",
      "z_bias",    "moment1",    "moment2", "gamma",  "beta",    "running_mean", "running_var", "mean",
      "invstd",    "pivot",      "shift",   "sums",   "dgamma",  "dbeta",        "coef_dy",     "coef_x",
      "coef_bias", "products",   "w_cov",   "mask",   "argmax",  "spare1",       "spare2",      "spare3",
      "spare4",    "spare5",     "spare6",  "spare7", "spare8"};
  static_assert(kNames.size() == kPortCount);
  return kNames[static_cast<std::size_t>(port)];
}

std::string describe(const Op& op) {
  if (!op.is_group()) return stages_text(op) + options_text(op);
  const Attached& attached = op.attached;
  // A transient result's op stands in brackets.
  const auto leading = [&](Role role, Made made) -> std::string {
    if (made == Made::kNo) return "";
    const std::string stages = stages_text(member(op, role)->op);
    return made == Made::kStored ? stages + ">" : "(" + stages + ")>";
  };
  const Op first = member(op, Role::kFirst)->op;
  const std::string tail = leading(Role::kTail, attached.tail);
  const bool tail_first = reader_of_tail(op).first == Role::kFirst;
  std::string stages = text(leading(Role::kBnApply, attached.bn_apply), tail_first ? tail : "",
                            stages_text(first)),
              options = options_text(first);
  if (op.is_pair()) {
    const Op second = member(op, Role::kSecond)->op;
    const char* const link = pick(op.companion.link, {"", ">", "&", "&&"});
    stages += text(link, tail_first ? "" : tail, stages_text(second));
    if (options_text(second) != options) options += text(" ", link, options_text(second));
  }
  if (!attached.finalize) return stages + options;
  return text(stages, ">finalize", options, " eps=", shortest(op.eps), " momentum=", shortest(op.momentum));
}

}  // namespace twinfuse::core
