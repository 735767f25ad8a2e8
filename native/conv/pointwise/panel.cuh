// A tensor's rows in a stage, for the kernels that sum products over rows.
#pragma once

#include "native/conv/pointwise/ring.cuh"

namespace twinfuse::native::pointwise {

// Tensor cores truncate as they add, so the sums of this many rows go into rounded ones.
inline constexpr int kRowsInRun = 256;

// A thread copies the same Pack of several rows.
template <int kChannels, int kRows>
struct Panel {
  static constexpr int kPacks = kChannels / kVector, kSize = kRows * kPacks,
                       kCopiedRows = kBlockThreads / kPacks;

  __device__ static int swizzled(int row, int pack) { return row * kPacks + (pack ^ (row % 8)); }
  __device__ static int own() { return swizzled(threadIdx.x / kPacks, threadIdx.x % kPacks); }
  __device__ int pack() const { return tile * kPacks + threadIdx.x % kPacks; }

  __device__ __forceinline__ void copy(uint4* to, int first_row, int rows) const {
#pragma unroll
    for (int i = 0; i < kRows / kCopiedRows; ++i) {
      const int row = first_row + threadIdx.x / kPacks + i * kCopiedRows;
      const bool exists = (repeats_last_row || row < rows) && pack() < matrix.packs;
      start_copy(
          to + own() + i * kBlockThreads,
          static_cast<const uint4*>(matrix.data) + (exists ? matrix.at(min(row, rows - 1), pack()) : 0),
          exists);
    }
  }

  // The left operand of multiply_add: 16 channels, from that Pack on, by 16 rows.
  __device__ static uint4 transposed(const uint4* panel, int row, int first_pack) {
    const int lane = threadIdx.x % 32;
    return load_four_transposed(panel + swizzled(row + lane / 16 * 8 + lane % 8, first_pack + lane / 8 % 2));
  }

  const Matrix& matrix;
  int tile = 0;
  bool repeats_last_row = false;  // Otherwise zeros follow it, which a prologue could turn into an Inf.
};

}  // namespace twinfuse::native::pointwise
