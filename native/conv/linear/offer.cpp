#include "native/conv/linear/offer.hpp"

#include "native/common/members.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

using core::Op;
using core::OpKind;

// The kernel loads single values, so that channel counts are free. That is too slow for larger layers.
bool is_small_linear(const Op& op) {
  constexpr std::int64_t kLongestSum = 4096, kMostWeights = 1 << 18;
  const core::Geometry& g = op.shape;
  if (!core::is_16_bit(op.dtype) || !g.is_linear() || g.n == 0 || std::max({g.n, g.c, g.k}) > kLongestSum ||
      g.c * g.k > kMostWeights)
    return false;
  if (op.kind == OpKind::kDataGrad || op.kind == OpKind::kWeightGrad) return op == op.bare();
  return op.kind == OpKind::kConvForward && op.epilogue.affine != core::Affine::kScaleBias &&
         op.gate() == core::Gate::kNone &&
         core::has_only<&core::Epilogue::affine, &core::Epilogue::activation>(op);
}

bool can_follow_linear(const Op& second, OpKind first) {
  if (first == OpKind::kWeightGrad) return second.kind == OpKind::kBiasGrad && second == second.bare();
  const bool forward = first == OpKind::kConvForward;
  return second.kind == (forward ? OpKind::kCopy : OpKind::kActivationGrad) &&
         second.gate() == (forward ? core::Gate::kNone : core::Gate::kInput) &&
         core::has_only<&core::Epilogue::activation>(second);
}

}  // namespace

Kernels linear_kernels(const Op& op) {
  const Members members(op);
  if (op.has_slices() || op.attached != core::Attached{} || !is_small_linear(members.first()) ||
      (op.is_pair() && !can_follow_linear(members.last(), op.kind)))
    return {};
  return {{"linear kernel", 0, [members](const Launch& launch) {
             Launch second = members.last(launch);
             if (!launch.op.is_pair()) second.args = {};
             launch_linear(members.first(launch), second);
           }}};
}

}  // namespace twinfuse::native
