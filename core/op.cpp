#include "core/op.hpp"

#include <array>

#include "core/mask.hpp"
#include "core/text.hpp"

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
    if (op_.has_mask()) add(access, {mask_bytes(op_.gate, op_.shape.rows(), op_.shape.c)}, {kMask});
  }
  std::vector<PortInfo> take() { return std::move(ports_); }

 private:
  const Op& op_;
  std::vector<PortInfo> ports_;
};

void add_convolution_ports(const Op& op, PortList& list) {
  const Geometry& g = op.shape;
  const Shape in = g.input_shape(), out = g.output().input_shape(), filter{g.k, g.r, g.s, g.c / g.groups};
  if (op.kind != OpKind::kDataGrad || op.bn_sums) list.read(in, {kX});
  if (op.prologue) list.read({g.c}, {kScale, kBias});
  if (op.epilogue == Epilogue::kBias) list.read({g.k}, {kBeta});
  if (op.epilogue == Epilogue::kScaleBias) list.read({g.k}, {kScale, kBias});
  if (op.residual != Residual::kNone) list.read(out, {kZ});
  if (op.kind != OpKind::kWeightGrad) list.read(filter, {kW});
  if (op.kind != OpKind::kConvForward) list.read(out, {kDy});
  if (op.kind == OpKind::kConvForward) list.write(out, {kY});
  if (op.moments != Moments::kNone) list.write({g.k}, {kMoment1, kMoment2});
  if (op.kind == OpKind::kWeightGrad) list.write(filter, {kDw});
  if (op.kind == OpKind::kDataGrad) list.add(op.add ? Access::kUpdate : Access::kWrite, in, {kDx});
  if (op.bn_sums) {
    list.read({g.c}, {kMean, kInvStd, kGamma, kBeta});
    list.write({g.c}, {kDGamma, kDBeta, kCoefDy, kCoefX, kCoefBias});
  }
}

void add_tail_ports(const Op& op, PortList& list) {
  const Shape all = op.shape.input_shape(), each{op.shape.c};
  list.read(all, {kX});
  if (op.residual != Residual::kNone) list.read(all, {kZ});
  if (op.residual == Residual::kScaled) list.read(each, {kZScale, kZBias});
  if (op.kind == OpKind::kTail) {
    list.read(each, {kScale, kBias});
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
  list.read(all, {kDy});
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
    case OpKind::kStats:
      list.read(all, {kX});
      list.write(each, {kMoment1, kMoment2});
      break;
    case OpKind::kFinalize:
      if (op.mode == Mode::kTrain) list.read(each, {kMoment1, kMoment2});
      list.read(each, {kGamma, kBeta});
      if (op.mode != Mode::kEval) list.write(each, {kMean, kInvStd});
      list.add(op.mode == Mode::kTrain ? Access::kUpdate : Access::kRead, each, {kRunningMean, kRunningVar});
      list.write(each, {kScale, kBias});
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
      list.read(each, {kBeta});
      if (op.residual != Residual::kNone) list.read(all, {kZ});
      list.write(all, {kY});
      break;
    case OpKind::kBiasGrad:
      list.read(all, {kDy});
      list.write(each, {kDBeta});
      break;
    case OpKind::kMaxPool:
      list.read(all, {kX});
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
  static constexpr std::array kNames{
      "conv_forward",  "weight_grad", "data_grad",      "stats",     "finalize",      "tail",
      "norm",          "relu_mask",   "relu_grad",      "tail_grad", "bn_sums",       "bn_apply",
      "add",           "bias",        "bias_grad",      "max_pool",  "max_pool_grad", "avg_pool",
      "avg_pool_grad", "layer_norm",  "layer_norm_grad"};
  static_assert(kNames.size() == static_cast<std::size_t>(OpKind::kLayerNormGrad) + 1);
  return kNames[static_cast<std::size_t>(kind)];
}

std::string_view name(Port port) {
  static constexpr std::array kNames{
      "x",    "z",       "y",      "dy",      "dx",      "dz",     "w",         "dw",           "scale",
      "bias", "z_scale", "z_bias", "moment1", "moment2", "gamma",  "beta",      "running_mean", "running_var",
      "mean", "invstd",  "dgamma", "dbeta",   "coef_dy", "coef_x", "coef_bias", "mask",         "argmax"};
  static_assert(kNames.size() == kPortCount);
  return kNames[static_cast<std::size_t>(port)];
}

std::string describe(const Op& op) {
  const auto pick = [](auto value, std::initializer_list<const char*> words) {
    return words.begin()[static_cast<int>(value)];
  };
  const Geometry& g = op.shape;
  const bool window = op.is_convolution() || op.kind == OpKind::kMaxPool || op.kind == OpKind::kMaxPoolGrad;
  return text(op.prologue ? "prologue+" : "", name(op.kind), op.add ? "+add" : "",
              op.kind == OpKind::kConvForward && op.moments != Moments::kNone ? "+stats" : "",
              op.bn_sums ? "+bn_sums" : "", pick(op.epilogue, {"", "+bias", "+scale+bias"}),
              pick(op.residual, {"", "+add", "+scaled_add"}), op.relu ? "+relu" : "", op.fork ? "+fork" : "",
              " n=", g.n, " c=", g.c, " h=", g.h, " w=", g.w, window ? window_text(g) : "",
              " dtype=", to_string(op.dtype), op.tf32 ? " tf32=1" : "", op.half_scale ? " scale=f16" : "",
              pick(op.moments, {"", " moments=centred", " moments=raw"}),
              pick(op.mode, {"", " mode=frozen", " mode=eval"}),
              pick(op.gate, {"", " gate=recompute", " gate=bits", " gate=legacy_words"}),
              op.eps != 0 ? " eps=" + shortest(op.eps) : "",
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

}  // namespace twinfuse::core
