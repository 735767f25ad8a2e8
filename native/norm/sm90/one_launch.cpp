#include "native/norm/sm90/one_launch.hpp"

#include <bit>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "native/common/divisor.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

bool suits_one_launch(const core::Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  const bool gate_fits = op.gate() == core::Gate::kBits ? op.activation().is_relu_or_none()
                                                        : !op.has_mask() && !op.activation().has_input();
  if (!core::is_16_bit(op.dtype) || !is_vectorized(op) || op.shape.rows() == 0 || !gate_fits) return false;
  if (op.kind == core::OpKind::kTailGrad) return core::has_only<&P::activation, &P::fork>(op);
  return op.kind == core::OpKind::kNorm &&
         core::has_only<&E::residual, &E::activation, &core::Op::eps, &core::Op::momentum>(op);
}

}  // namespace

Kernels one_launch_norm_kernels(const core::Op& op, const gpu::Hardware& hardware) {
  constexpr int kThreads = 256, kResident = 2, kLargestCluster = 16;
  constexpr int kMostRows = 64;  // Of a thread. It adds those up in f32.
  Kernels kernels;
  if (!suits_one_launch(op)) return kernels;
  for (const int lanes : {4, 8}) {
    const int slabs = ceil_div(op.shape.c, lanes * kVector),
              steps = ceil_div(op.shape.rows(), kThreads / lanes);
    const int wanted =
        std::clamp(kResident * hardware.multiprocessors / slabs, 1, std::min(steps, kLargestCluster));
    const NormClusters clusters{lanes, static_cast<int>(std::bit_floor(1U * wanted))};
    if (ceil_div(steps, clusters.blocks) > kMostRows) continue;
    kernels.push_back({core::text("one-launch norm kernel, ", lanes * kVector, " channels"), 0,
                       [=](const Launch& launch) { launch_norm_clusters(clusters, launch); }});
  }
  return kernels;
}

}  // namespace twinfuse::native
