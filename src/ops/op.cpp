#include "ops/op.hpp"

#include <array>

#include "base/text.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

class PortList {
 public:
  explicit PortList(const Op& op) : op_(op) {}

  void add(Access access, const Shape& shape, std::initializer_list<Port> list) {
    for (const Port port : list) ports_.push_back({port, access, port_dtype(op_, port), shape});
  }
  void read(const Shape& shape, std::initializer_list<Port> list) { add(Access::kRead, shape, list); }
  void write(const Shape& shape, std::initializer_list<Port> list) { add(Access::kWrite, shape, list); }
  void mask(Access access) {
    const Geometry masked = op_.kind == OpKind::kConvForward ? op_.shape.output() : op_.shape;
    if (op_.has_mask()) add(access, {mask_bytes(op_.gate, masked.rows(), masked.c)}, {kMask});
  }
  std::vector<PortInfo> take() { return std::move(ports_); }

 private:
  const Op& op_;
  std::vector<PortInfo> ports_;
};

// What kDataGrad does after its convolution.
void add_gradient_epilogue_ports(const Op& op, PortList& list) {
  list.mask(Access::kRead);
  list.add(op.add ? Access::kUpdate : Access::kWrite, op.shape.input_shape(), {kDx});
  if (!op.bn_sums) return;
  list.read(op.shape.input_shape(), {kX});
  list.read({op.shape.c}, {kMean, kInvStd, kGamma, kBeta});
  list.write({op.shape.c}, {kDGamma, kDBeta, kCoefDy, kCoefX, kCoefBias});
}

void add_convolution_ports(const Op& op, PortList& list) {
  const Geometry& g = op.shape;
  const Shape in = g.input_shape(), out = g.output().input_shape(), filter{g.k, g.r, g.s, g.c / g.groups};
  if (op.kind != OpKind::kDataGrad) list.read(in, {kX});
  if (op.prologue || op.corrected) list.read({g.c}, {kScale, kBias});
  if (op.corrected) {
    list.read(in, {kZ});
    list.read({g.c, 1, 1, g.c}, {kCorrection});
  }
  if (op.epilogue == Epilogue::kBias) list.read({g.k}, {kBeta});
  if (op.epilogue == Epilogue::kScaleBias) list.read({g.k}, {kScale, kBias});
  if (op.residual != Residual::kNone) list.read(out, {kZ});
  if (op.residual == Residual::kScaled) list.read({g.k}, {kZScale, kZBias});
  if (op.kind != OpKind::kWeightGrad) list.read(filter, {kW});
  if (op.kind != OpKind::kConvForward) list.read(out, {kDy});
  if (op.kind == OpKind::kConvForward) {
    list.write(out, {kY});
    list.mask(Access::kWrite);
  }
  if (op.moments != Moments::kNone) list.write({g.k}, {kMoment1, kMoment2});
  if (op.kind == OpKind::kWeightGrad) list.write(filter, {kDw});
  if (op.kind == OpKind::kDataGrad) add_gradient_epilogue_ports(op, list);
}

// kProducts, and the three ops that work on its results.
void add_gram_ports(const Op& op, PortList& list) {
  const Geometry& g = op.shape;
  const Shape filter{g.k, 1, 1, g.c}, square{g.c, 1, 1, g.c};
  if (op.kind == OpKind::kProducts) {
    list.read(g.input_shape(), {kX});
    if (!op.gram) list.read(g.output().input_shape(), {kDy});
    list.write(filter, {kProducts});
    list.write({g.k}, {kSums});
    return;
  }
  list.read(filter, {kW});
  list.read({g.c}, {kSums});
  if (op.kind == OpKind::kGramMoments) {
    list.read(square, {kProducts});
    list.read({g.c}, {kPivot});
    list.write(filter, {kWCov});
    list.write({g.k}, {kMoment1, kMoment2, kShift});
    return;
  }
  list.read({g.k}, {kGamma, kInvStd, kDBeta});
  if (op.kind == OpKind::kGramWeights) {
    list.read(filter, {kProducts, kWCov});
    list.write({g.k}, {kDGamma});
    list.write(filter, {kDw, kScaledW});
  } else {
    list.read({g.k}, {kDGamma});
    list.read(filter, {kScaledW});
    list.write(square, {kCorrection});
    list.write({g.c}, {kScale, kBias});
  }
}

void add_tail_ports(const Op& op, PortList& list) {
  const Shape all = op.shape.input_shape(), each{op.shape.c};
  list.read(all, {kX});
  if (op.residual != Residual::kNone) list.read(all, {kZ});
  if (op.residual == Residual::kScaled) list.read(each, {kZScale, kZBias});
  if (op.kind == OpKind::kTail) {
    list.read(each, {kScale, kBias});
    if (op.pivoted) {
      list.read(each, {kBeta});
      list.write(each, {kPivot});
    }
  } else {
    list.read(each, {kGamma, kBeta});
    list.write(each, {kMean, kInvStd});
    list.add(Access::kUpdate, each, {kRunningMean, kRunningVar});
  }
  list.write(all, {kY});
  list.mask(Access::kWrite);
}

// kReluGrad, kTailGrad and kBnSums.
void add_gated_ports(const Op& op, PortList& list) {
  const Shape all = op.shape.input_shape(), each{op.shape.c};
  const bool recompute = op.gate == Gate::kRecompute, training = op.mode == Mode::kTrain;
  const bool sums = op.kind == OpKind::kBnSums || (op.kind == OpKind::kTailGrad && training);
  list.read(op.pooled ? op.shape.output().input_shape() : all, {kDy});
  if (op.add || op.bn_sums) return add_gradient_epilogue_ports(op, list);
  if (op.pooled) list.read(op.shape.output().input_shape(), {kArgmax});
  list.mask(Access::kRead);
  if (sums || recompute) {
    list.read(all, {kX});
    list.read(each, {kMean});
  }
  if (op.kind != OpKind::kReluGrad || recompute) list.read(each, {kInvStd, kGamma});
  // cuDNN's BN backward wants beta even where the result does not depend on it.
  if (sums || recompute) list.read(each, {kBeta});
  if (op.fork) list.write(all, {kDz});
  if (sums) list.write(each, {kDGamma, kDBeta});
  if (op.kind != OpKind::kBnSums) list.write(all, {kDx});
  if (op.kind == OpKind::kBnSums && training) list.write(each, {kCoefDy, kCoefX, kCoefBias});
}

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

}  // namespace

std::vector<PortInfo> ports(const Op& op) {
  const Geometry& g = op.shape;
  const Shape all = g.input_shape(), each{g.c};
  const auto pooled = [&] { return g.output().input_shape(); };
  PortList list(op);
  switch (op.kind) {
    case OpKind::kConvForward:
    case OpKind::kWeightGrad:
    case OpKind::kDataGrad:
      add_convolution_ports(op, list);
      break;
    case OpKind::kProducts:
    case OpKind::kGramMoments:
    case OpKind::kGramWeights:
    case OpKind::kGramCorrection:
      add_gram_ports(op, list);
      break;
    case OpKind::kStats:
      list.read(all, {kX});
      list.write(each, {kMoment1, kMoment2});
      break;
    case OpKind::kFinalize:
      if (op.mode == Mode::kTrain) list.read(each, {kMoment1, kMoment2});
      if (op.pivoted) list.read(each, {kShift});
      list.read(each, {kGamma, kBeta});
      if (op.mode != Mode::kEval) list.write(each, {kMean, kInvStd});
      list.add(op.mode == Mode::kTrain ? Access::kUpdate : Access::kRead, each, {kRunningMean, kRunningVar});
      list.write(each, {kScale, kBias});
      break;
    case OpKind::kSyncFinalize:
      list.read(each, {kMoment1, kMoment2, kGamma, kBeta});
      if (op.add) list.read(each, {kShift});
      list.add(Access::kUpdate, each, {kRunningMean, kRunningVar});
      list.write(each, {kMean, kInvStd, kScale, kBias});
      break;
    case OpKind::kSyncCoefficients:
      list.read(each, {kDGamma, kDBeta, kGamma, kMean, kInvStd});
      list.write(each, {kCoefDy, kCoefX, kCoefBias});
      break;
    case OpKind::kTail:
    case OpKind::kNorm:
      add_tail_ports(op, list);
      break;
    case OpKind::kReluMask:
      list.read(all, {kY});
      list.mask(Access::kWrite);
      break;
    case OpKind::kReluGrad:
    case OpKind::kTailGrad:
    case OpKind::kBnSums:
      add_gated_ports(op, list);
      break;
    case OpKind::kBnApply:
      list.read(all, {kDy, kX});
      list.read(each, {kCoefDy, kCoefX, kCoefBias});
      list.write(all, {kDx});
      break;
    case OpKind::kAdd:
      list.read(all, {kX});
      list.add(Access::kUpdate, all, {kY});
      break;
    case OpKind::kBias:
      list.read(all, {kX});
      if (!op.no_bias) list.read(each, {kBeta});
      if (op.residual != Residual::kNone) list.read(all, {kZ});
      list.write(all, {kY});
      break;
    case OpKind::kBiasGrad:
      list.read(all, {kDy});
      list.write(each, {kDBeta});
      break;
    case OpKind::kMaxPool:
      list.read(all, {kX});
      if (op.prologue) list.read(each, {kScale, kBias});
      list.write(pooled(), {kY, kArgmax});
      break;
    case OpKind::kMaxPoolGrad:
      list.read(pooled(), {kDy, kArgmax});
      list.write(all, {kDx});
      break;
    case OpKind::kAvgPool:
      list.read(all, {kX});
      list.write({g.n, 1, 1, g.c}, {kY});
      break;
    case OpKind::kAvgPoolGrad:
      list.read({g.n, 1, 1, g.c}, {kDy});
      list.write(all, {kDx});
      break;
    case OpKind::kLayerNorm:
      list.read(all, {kX});
      list.read(each, {kGamma, kBeta});
      if (op.mode == Mode::kTrain) list.write({g.rows()}, {kMean, kInvStd});
      list.write(all, {kY});
      break;
    case OpKind::kLayerNormGrad:
      list.read(all, {kDy, kX});
      list.read(each, {kGamma});
      list.read({g.rows()}, {kMean, kInvStd});
      list.write(all, {kDx});
      list.write(each, {kDGamma, kDBeta});
      break;
  }
  return list.take();
}

std::string_view name(OpKind kind) {
  static constexpr std::array kNames{"conv_forward",
                                     "weight_grad",
                                     "products",
                                     "data_grad",
                                     "stats",
                                     "finalize",
                                     "tail",
                                     "norm",
                                     "relu_mask",
                                     "relu_grad",
                                     "tail_grad",
                                     "bn_sums",
                                     "bn_apply",
                                     "add",
                                     "bias",
                                     "bias_grad",
                                     "max_pool",
                                     "max_pool_grad",
                                     "avg_pool",
                                     "avg_pool_grad",
                                     "sync_finalize",
                                     "sync_coefficients",
                                     "gram_moments",
                                     "gram_weights",
                                     "gram_correction",
                                     "layer_norm",
                                     "layer_norm_grad"};
  static_assert(kNames.size() == static_cast<std::size_t>(OpKind::kLayerNormGrad) + 1);
  return kNames[static_cast<std::size_t>(kind)];
}

std::string_view name(Port port) {
  static constexpr std::array kNames{
      "x",        "z",          "y",        "dy",    "dx",           "dz",          "w",
      "scaled_w", "correction", "dw",       "scale", "bias",         "z_scale",     "z_bias",
      "moment1",  "moment2",    "gamma",    "beta",  "running_mean", "running_var", "mean",
      "invstd",   "pivot",      "shift",    "sums",  "dgamma",       "dbeta",       "coef_dy",
      "coef_x",   "coef_bias",  "products", "w_cov", "mask",         "argmax"};
  static_assert(kNames.size() == kPortCount);
  return kNames[static_cast<std::size_t>(port)];
}

std::string describe(const Op& op) {
  const auto pick = [](auto value, std::initializer_list<const char*> words) {
    return words.begin()[static_cast<int>(value)];
  };
  const Geometry& g = op.shape;
  const bool window = op.is_convolution() || op.is_gram() || op.pooled || op.kind == OpKind::kMaxPool ||
                      op.kind == OpKind::kMaxPoolGrad;
  return text(op.prologue ? "prologue+" : "", op.pooled ? "max_pool_grad+" : "", op.gram ? "gram_" : "",
              op.no_bias ? "copy" : name(op.kind), op.corrected ? "+correction" : "", op.add ? "+add" : "",
              op.kind == OpKind::kConvForward && op.moments != Moments::kNone ? "+stats" : "",
              op.bn_sums ? "+bn_sums" : "", pick(op.epilogue, {"", "+bias", "+scale+bias"}),
              pick(op.residual, {"", "+add", "+scaled_add"}), op.relu ? "+relu" : "", op.fork ? "+fork" : "",
              op.pivoted ? "+pivot" : "", " n=", g.n, " c=", g.c, " h=", g.h, " w=", g.w,
              window ? window_text(g) : "", " dtype=", to_string(op.dtype), op.tf32 ? " tf32=1" : "",
              op.half_scale ? " scale=f16" : "", pick(op.moments, {"", " moments=centred", " moments=raw"}),
              pick(op.mode, {"", " mode=frozen", " mode=eval"}),
              pick(op.gate, {"", " gate=recompute", " gate=bits", " gate=legacy_words"}),
              op.passes_zero ? " zero=passes" : "", op.eps != 0 ? " eps=" + shortest(op.eps) : "",
              op.momentum != 0 ? " momentum=" + shortest(op.momentum) : "",
              op.alpha1 != 1 ? " alpha1=" + shortest(op.alpha1) : "",
              op.alpha2 != 1 ? " alpha2=" + shortest(op.alpha2) : "");
}

std::size_t traffic(const Op& op) {
  const bool two_passes =
      op.kind == OpKind::kNorm || (op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain);
  std::size_t bytes = 0;
  for (const PortInfo& info : ports(op)) {
    if (is_per_channel(info.port)) continue;
    const bool twice =
        info.access == Access::kUpdate || (two_passes && (info.port == kX || info.port == kDy));
    bytes += info.bytes() * (twice ? 2 : 1);
  }
  return bytes;
}

double flops(const Op& op) {
  if (!op.is_convolution()) return 0;
  const Geometry& g = op.shape;
  const std::int64_t per_pixel = g.k * g.r * g.s * (g.c / g.groups) + (op.corrected ? g.c * g.c : 0);
  return 2 * static_cast<double>(g.output_rows()) * static_cast<double>(per_pixel);
}

}  // namespace twinfuse::core
