#include "ops/ports.hpp"

#include <algorithm>

#include "ops/group.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

class PortList {
 public:
  explicit PortList(const Op& op) : op_(op) {}

  void add(Access access, const Shape& shape, std::initializer_list<Port> list) {
    for (const Port port : list) {
      const Slice* const slice = slice_at(op_.slices, port);
      ports_.push_back({port, access, port_dtype(op_, port), shape, slice != nullptr ? *slice : Slice{}});
    }
  }
  void read(const Shape& shape, std::initializer_list<Port> list) { add(Access::kRead, shape, list); }
  void write(const Shape& shape, std::initializer_list<Port> list) { add(Access::kWrite, shape, list); }
  // What the activation leaves for its gradient.
  void gate(Access access) {
    const Geometry g = result();
    if (op_.has_mask()) add(access, {mask_bytes(op_.gate(), g.rows(), g.c)}, {kMask});
    if (op_.activation().has_input() && op_.kind != OpKind::kActivationMask)
      add(access, g.input_shape(), {kU});
  }

  void factor(Access access = Access::kRead, Port port = kFactor) {
    const Geometry g = result();
    switch (op_.factor()) {
      case Factor::kNone:
        return;
      case Factor::kChannel:
        return add(access, {g.c}, {port});
      case Factor::kImage:
        return add(access, {g.n, 1, 1, 1}, {port});
      case Factor::kImageChannel:
        return add(access, {g.n, 1, 1, g.c}, {port});
      case Factor::kElement:
        return add(access, g.input_shape(), {port});
    }
  }

  // The factor and the residual of a forward op.
  void operands() {
    factor();
    if (op_.epilogue.residual != Residual::kNone) read(result().input_shape(), {kZ});
    if (op_.epilogue.residual == Residual::kScaled) read({result().c}, {kZScale, kZBias});
  }

  std::vector<PortInfo> take() { return std::move(ports_); }

 private:
  Geometry result() const { return op_.kind == OpKind::kConvForward ? op_.shape.output() : op_.shape; }

  const Op& op_;
  std::vector<PortInfo> ports_;
};

// What kDataGrad does after its convolution.
void add_gradient_epilogue_ports(const Op& op, PortList& list) {
  list.gate(Access::kRead);
  list.add(op.epilogue.accumulate ? Access::kUpdate : Access::kWrite, op.shape.input_shape(), {kDx});
  if (!op.epilogue.bn_sums) return;
  list.read(op.shape.input_shape(), {kX});
  list.read({op.shape.c}, {kMean, kInvStd, kGamma, kBeta});
  list.write({op.shape.c}, {kDGamma, kDBeta, kCoefDy, kCoefX, kCoefBias});
}

void add_convolution_ports(const Op& op, PortList& list) {
  const Geometry& g = op.shape;
  const Shape in = g.input_shape(), out = g.output().input_shape(), filter{g.k, g.r, g.s, g.c / g.groups};
  if (op.kind != OpKind::kDataGrad) list.read(in, {kX});
  if (op.prologue.affine || op.epilogue.corrected) list.read({g.c}, {kScale, kBias});
  if (op.epilogue.corrected) {
    list.read(in, {kZ});
    list.read({g.c, 1, 1, g.c}, {kCorrection});
  }
  if (op.epilogue.spread > 0) list.read(op.spreading().output().input_shape(), {kZ});
  if (op.epilogue.affine == Affine::kBias) list.read({g.k}, {kBeta});
  if (op.epilogue.affine == Affine::kScaleBias) list.read({g.k}, {kScale, kBias});
  if (op.kind == OpKind::kConvForward) list.operands();
  if (op.kind == OpKind::kDataGrad) list.factor();
  if (op.kind != OpKind::kWeightGrad) list.read(filter, {kW});
  if (op.kind != OpKind::kConvForward) list.read(out, {kDy});
  if (op.kind == OpKind::kConvForward) {
    list.write(out, {kY});
    list.gate(Access::kWrite);
  }
  if (op.moments() != Moments::kNone) list.write({g.k}, {kMoment1, kMoment2});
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
    list.factor();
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
  list.operands();
  if (op.kind == OpKind::kBias) list.read(each, {kBeta});
  if (op.kind == OpKind::kTail) {
    list.read(each, {kScale, kBias});
    if (op.epilogue.pivoted) {
      list.read(each, {kBeta});
      list.write(each, {kPivot});
    }
  } else if (op.kind == OpKind::kNorm) {
    list.read(each, {kGamma, kBeta});
    list.write(each, {kMean, kInvStd});
    list.add(Access::kUpdate, each, {kRunningMean, kRunningVar});
  }
  list.write(all, {kY});
  list.gate(Access::kWrite);
}

// kActivationGrad, kTailGrad and kBnSums.
void add_gated_ports(const Op& op, PortList& list) {
  const Shape all = op.shape.input_shape(), each{op.shape.c};
  const bool recompute = op.gate() == Gate::kRecompute, training = op.mode == Mode::kTrain;
  const bool sums = op.kind == OpKind::kBnSums || (op.kind == OpKind::kTailGrad && training);
  list.read(op.prologue.unpool ? op.shape.output().input_shape() : all, {kDy});
  list.factor();
  if (op.epilogue.accumulate || op.epilogue.bn_sums) return add_gradient_epilogue_ports(op, list);
  if (op.prologue.excited) list.read({op.shape.n, 1, 1, op.shape.c}, {kFactor, kZ});
  if (op.prologue.unpool) list.read(op.shape.output().input_shape(), {kArgmax});
  list.gate(Access::kRead);
  if (sums || recompute) {
    list.read(all, {kX});
    list.read(each, {kMean});
  }
  if (op.kind != OpKind::kActivationGrad || recompute) list.read(each, {kInvStd, kGamma});
  // cuDNN's BN backward wants beta even where the result does not depend on it.
  if (sums || recompute) list.read(each, {kBeta});
  if (op.prologue.fork) list.write(all, {kDz});
  if (sums) list.write(each, {kDGamma, kDBeta});
  if (op.kind != OpKind::kBnSums) list.write(all, {kDx});
  if (op.kind == OpKind::kBnSums && training) list.write(each, {kCoefDy, kCoefX, kCoefBias});
}

std::vector<PortInfo> own_ports(const Op& op) {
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
      if (op.prologue.shifted) list.read(each, {kShift});
      list.read(each, {kGamma, kBeta});
      if (op.mode != Mode::kEval) list.write(each, {kMean, kInvStd});
      list.add(op.mode == Mode::kTrain ? Access::kUpdate : Access::kRead, each, {kRunningMean, kRunningVar});
      list.write(each, {kScale, kBias});
      break;
    case OpKind::kSyncFinalize:
      list.read(each, {kMoment1, kMoment2, kGamma, kBeta});
      if (op.prologue.shifted) list.read(each, {kShift});
      list.add(Access::kUpdate, each, {kRunningMean, kRunningVar});
      list.write(each, {kMean, kInvStd, kScale, kBias});
      break;
    case OpKind::kSyncCoefficients:
      list.read(each, {kDGamma, kDBeta, kGamma, kMean, kInvStd});
      list.write(each, {kCoefDy, kCoefX, kCoefBias});
      break;
    case OpKind::kTail:
    case OpKind::kBias:
    case OpKind::kCopy:
    case OpKind::kNorm:
      add_tail_ports(op, list);
      break;
    case OpKind::kActivationMask:
      list.read(all, {kY});
      list.gate(Access::kWrite);
      break;
    case OpKind::kActivationGrad:
    case OpKind::kTailGrad:
    case OpKind::kBnSums:
      add_gated_ports(op, list);
      break;
    case OpKind::kBnApply:
      list.read(op.prologue.unpool ? pooled() : all, {kDy});
      list.read(all, {kX});
      if (op.prologue.unpool) list.read(pooled(), {kArgmax});
      if (op.prologue.excited) list.read({g.n, 1, 1, g.c}, {kFactor, kZ});
      if (op.gate() == Gate::kRecompute) list.read(each, {kMean, kInvStd, kGamma, kBeta});
      list.read(each, {kCoefDy, kCoefX, kCoefBias});
      list.add(op.epilogue.accumulate ? Access::kUpdate : Access::kWrite, all, {kDx});
      break;
    case OpKind::kAdd:
      list.read(all, {kX});
      list.add(Access::kUpdate, all, {kY});
      break;
    case OpKind::kFill:
      list.write(all, {kY});
      break;
    case OpKind::kShuffle:
      list.read(all, {kX});
      list.write(all, {kY});
      break;
    case OpKind::kFactorGrad:
      list.read(all, {kDy, kX});
      if (op.prologue.affine) list.read(each, {kScale, kBias});
      list.factor(Access::kWrite, kDFactor);
      break;
    case OpKind::kPlaneSums:
      list.read(all, {kDy, kX});
      list.read(each, {kMean, kInvStd, kGamma, kBeta});
      list.write({g.n, 1, 1, g.c}, {kDFactor});
      list.write({g.n, kPlaneSumCount, 1, g.c}, {kProducts});
      break;
    case OpKind::kExcitedSums:
      list.read({g.n, kPlaneSumCount, 1, g.c}, {kProducts});
      list.read({g.n, 1, 1, g.c}, {kFactor, kZ});
      list.read(each, {kMean, kInvStd, kGamma});
      list.write(each, {kDGamma, kDBeta, kCoefDy, kCoefX, kCoefBias});
      break;
    case OpKind::kResample:
      list.read(all, {kX});
      list.write(pooled(), {kY});
      break;
    case OpKind::kResampleGrad:
      list.read(pooled(), {kDy});
      list.write(all, {kDx});
      break;
    case OpKind::kPoolArgmax:
      list.read(all, {kX});
      list.write(pooled(), {kArgmax});
      break;
    case OpKind::kBiasGrad:
      list.read(all, {kDy});
      list.write(each, {kDBeta});
      break;
    case OpKind::kMaxPool:
      list.read(all, {kX});
      if (op.prologue.affine) list.read(each, {kScale, kBias});
      list.write(pooled(), {kY});
      if (op.mode != Mode::kEval) list.write(pooled(), {kArgmax});
      break;
    case OpKind::kMaxPoolGrad:
      list.read(pooled(), {kDy, kArgmax});
      list.write(all, {kDx});
      break;
    case OpKind::kAvgPool:
      list.read(all, {kX});
      if (op.prologue.affine) list.read(each, {kScale, kBias});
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

}  // namespace

std::vector<PortInfo> ports(const Op& op) {
  if (!op.is_group()) return own_ports(op);
  std::vector<PortInfo> all;
  for (const Member& member : members(op)) {
    for (PortInfo info : own_ports(member.op)) {
      info.transient = is_transient(op, member.role, info.port);
      info.port = member.place(info.port);
      if (std::ranges::count(all, info.port, &PortInfo::port) == 0) all.push_back(info);
    }
  }
  return all;
}

std::size_t traffic(const Op& op) {
  const bool two_passes =
      op.kind == OpKind::kNorm || (op.kind == OpKind::kTailGrad && op.mode == Mode::kTrain);
  std::size_t bytes = 0;
  for (const PortInfo& info : ports(op)) {
    if (info.transient || is_per_channel(origin_of(op, info.port).port)) continue;
    const bool twice =
        info.access == Access::kUpdate || (two_passes && (info.port == kX || info.port == kDy));
    bytes += info.dense_bytes() * (twice ? 2 : 1);
  }
  return bytes;
}

double flops(const Op& op) {
  if (op.is_group()) {
    double total = 0;
    for (const Member& member : members(op)) total += flops(member.op);
    return total;
  }
  if (!op.is_convolution()) return 0;
  const Geometry& g = op.shape;
  const std::int64_t per_pixel = g.k * g.r * g.s * (g.c / g.groups) + (op.epilogue.corrected ? g.c * g.c : 0);
  return 2 * static_cast<double>(g.output_rows()) * static_cast<double>(per_pixel);
}

}  // namespace twinfuse::core
