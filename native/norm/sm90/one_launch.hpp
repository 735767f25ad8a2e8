// A whole batch norm, or its whole gradient, in one launch on compute capability 9.0. On a small tensor, the
// usual three kernels take longer to start and end than to run. Here a cluster of blocks has all rows of a
// few channels, and adds up their sums in shared memory. Its second pass finds those rows in the cache.
#pragma once

#include "native/candidate.hpp"

namespace twinfuse::native {

// For kNorm, and for kTailGrad in training.
Kernels one_launch_norm_kernels(const core::Op& op, const gpu::Hardware& hardware);

struct NormClusters {
  int lanes;   // The Packs of a row that one cluster has: 4 or 8.
  int blocks;  // In a cluster.
};

void launch_norm_clusters(const NormClusters& clusters, const Launch& launch);

}  // namespace twinfuse::native
