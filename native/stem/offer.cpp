#include "native/stem/offer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "native/stem/sm90/kernels.hpp"

namespace twinfuse::native {
namespace {

using core::Geometry;
using core::Op;
using core::OpKind;

bool is_undilated(const Geometry& g) { return g.dilation_h == 1 && g.dilation_w == 1; }

bool is_stem_convolution(const Op& op) {
  const Geometry& g = op.shape;
  return !op.prologue.affine && g.c <= kStemChannels && g.k % kVector == 0 && g.groups == 1 &&
         is_undilated(g) && std::max(g.r, g.s) <= kStemFilter &&
         std::max(g.stride_h, g.stride_w) <= kStemStride;
}

bool has_stem_epilogue(const Op& op) {
  return (op.epilogue.affine == core::Affine::kScaleBias || !op.epilogue.changes_values()) &&
         op.epilogue.residual == core::Residual::kNone && !op.has_mask();
}

bool is_stem_pool(const Op& op) {
  const Geometry& g = op.shape;
  return op.prologue.affine && op.prologue.activation.present() && op.mode != Mode::kEval &&
         g.c % kVector == 0 && std::max(g.r, g.s) <= kStemWindow && is_undilated(g);
}

bool is_stem_pool_gradient(const Op& op) {
  const Geometry& g = op.shape;
  return op.prologue.unpool && op.mode == Mode::kTrain && op.gate() == core::Gate::kRecompute &&
         g.c % kVector == 0 && g == core::stem_pool(g);
}

}  // namespace

Kernels stem_kernels(const Op& op, const gpu::Hardware& hardware) {
  const int multiprocessors = hardware.multiprocessors;
  Kernels kernels;
  if (!core::is_16_bit(op.dtype) || op.has_general_stages() || op.has_slices() || op.is_pair() ||
      op.attached.tail != core::Made::kNo || op.attached.excited)
    return kernels;
  const bool convolves =
      (op.kind == OpKind::kConvForward || op.kind == OpKind::kWeightGrad) && is_stem_convolution(op);
  if (convolves && hardware.is_hopper()) kernels = hopper_stem::kernels(op, hardware);
  if (op.is_group()) return kernels;
  const auto add = [&](const Launcher& launcher, std::size_t bytes) {
    kernels.push_back({core::text("stem ", core::name(op.kind), " kernel"), bytes, launcher});
  };
  if (convolves && op.kind == OpKind::kWeightGrad) {
    add(launch_stem_weight_gradient, stem_weight_gradient_bytes(op, hardware));
  } else if (convolves && has_stem_epilogue(op)) {
    add(launch_stem_forward, stem_forward_bytes(op, multiprocessors));
  } else if (op.kind == OpKind::kMaxPool && is_stem_pool(op)) {
    add(launch_stem_pool, 0);
  } else if ((op.kind == OpKind::kTailGrad || op.kind == OpKind::kBnSums) && is_stem_pool_gradient(op)) {
    add(launch_stem_pool_gradient, partial_sum_bytes(op.shape.c, multiprocessors));
  }
  return kernels;
}

}  // namespace twinfuse::native
