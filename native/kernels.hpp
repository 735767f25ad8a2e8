// The launches. Each queues one op on the stream.
#pragma once

#include "gpu/hardware.hpp"
#include "ops/group.hpp"

namespace twinfuse::native {

struct Launch {
  core::Op op;
  core::Args args;
  void* workspace;
  Stream stream;
  gpu::Hardware hardware;
  const Launch* finalize = nullptr;  // On the host: that of an attached kFinalize.

  Launch of(const core::Member& member) const {
    return {member.op, member.pick(args), workspace, stream, hardware, finalize};
  }
};

// Channel counts that are a multiple of this take the vectorized kernels.
inline constexpr int kVector = 8;
inline bool is_vectorized(const core::Op& op) { return op.shape.c % kVector == 0 && op.slices.is_aligned(); }

inline constexpr int kMostBlocksPerMultiprocessor = 8;

// For the kernels that sum over rows: two doubles for each channel of each block.
inline std::size_t partial_sum_bytes(std::int64_t channels, int multiprocessors) {
  const std::int64_t blocks = std::int64_t{multiprocessors} * kMostBlocksPerMultiprocessor;
  return 2 * sizeof(double) * (channels + blocks * (channels < 32 * kVector ? channels : 32 * kVector));
}

void launch_statistics(const Launch& launch);
void launch_finalize(const Launch& launch);
void launch_tail(const Launch& launch);         // Also kAdd, kBias and kCopy.
void launch_legacy_tail(const Launch& launch);  // kTail with ActivationStage::passes_zero.
void launch_mask(const Launch& launch);
void launch_gradient_sums(const Launch& launch);   // kBnSums, kBiasGrad, and kTailGrad's first pass.
void launch_gradient_apply(const Launch& launch);  // kBnApply, kActivationGrad, and kTailGrad's second pass.
void launch_gradient_epilogue(const Launch& launch);  // kActivationGrad with `accumulate` or `bn_sums`.
void launch_pooling(const Launch& launch);            // Max and global average, in both directions.
void launch_resampling(const Launch& launch);         // kResample, kResampleGrad, kShuffle and kFill.
// kFactorGrad, alone or as the companion of the product's other gradient; and kAvgPool of large images.
void launch_image_sums(const Launch& launch);
std::size_t image_sum_bytes(const core::Op& op);
void launch_plane_sums(const Launch& launch);
std::size_t plane_sum_bytes(const core::Op& op, int multiprocessors);
void launch_excited_sums(const Launch& launch);
void launch_layer_norm(const Launch& launch);  // Both directions.
void launch_direct_convolution(const Launch& launch);

// Adds up a workspace of `parts` f32 matrices into products or dw. With `sums`, k column sums follow each
// matrix. The parts are undefined afterwards.
void add_partial_products(const Launch& launch, int parts, bool sums);

// These write an op's per-channel results from a workspace of [blocks, channels] pairs of doubles. The first
// also runs an attached kFinalize.
void finish_statistics(const Launch& launch,
                       unsigned blocks);  // Sums of y and y^2; k channels in a convolution.
void finish_gradient_sums(const Launch& launch, unsigned blocks);  // Sums of g and g * (x - mean).

// That workspace for a convolution, and whichever of the two its epilogue asks for.
inline std::size_t convolution_sum_bytes(const core::Op& op, int blocks) {
  const std::int64_t channels = op.kind == core::OpKind::kConvForward ? op.shape.k : op.shape.c;
  return op.convolves_and_sums() ? 2 * sizeof(double) * blocks * channels : 0;
}
inline void finish_convolution_sums(const Launch& launch, int blocks) {
  if (launch.op.epilogue.bn_sums) finish_gradient_sums(launch, blocks);
  if (launch.op.moments() != core::Moments::kNone) finish_statistics(launch, blocks);
}

}  // namespace twinfuse::native
