#include "native/stem/offer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "native/candidate.hpp"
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
         g.c % kVector == 0 && g.r == 3 && g.s == 3 && g.stride_h == 2 && g.stride_w == 2 &&
         is_undilated(g) && g.pad_top == 1 && g.pad_bottom == 1 && g.pad_left == 1 && g.pad_right == 1;
}

}  // namespace

void add_stem_candidate(const Op& op, const gpu::Hardware& hardware, core::Offer& offer) {
  const int multiprocessors = hardware.multiprocessors;
  if (!core::is_16_bit(op.dtype) || op.has_general_stages() || op.has_slices()) return;
  const auto add = [&](const Launcher& launcher, std::size_t bytes) {
    const std::string name = core::text("stem ", core::name(op.kind), " kernel");
    offer.candidates.insert(offer.candidates.begin(), kernel_candidate(name, op, hardware, bytes, launcher));
  };
  if (op.kind == OpKind::kConvForward && is_stem_convolution(op) && has_stem_epilogue(op)) {
    add(launch_stem_forward, stem_forward_bytes(op, multiprocessors));
  } else if (op.kind == OpKind::kWeightGrad && is_stem_convolution(op)) {
    add(launch_stem_weight_gradient, stem_weight_gradient_bytes(op, hardware));
  } else if (op.kind == OpKind::kMaxPool && is_stem_pool(op)) {
    add(launch_stem_pool, 0);
  } else if (op.kind == OpKind::kTailGrad && is_stem_pool_gradient(op)) {
    add(launch_stem_pool_gradient, partial_sum_bytes(op.shape.c, multiprocessors));
  }
  const bool convolves = op.kind == OpKind::kConvForward || op.kind == OpKind::kWeightGrad;
  if (!hardware.is_hopper() || !convolves || !is_stem_convolution(op)) return;
  std::ranges::move(hopper_stem::candidates(op, hardware),
                    std::inserter(offer.candidates, offer.candidates.begin()));
}

}  // namespace twinfuse::native
