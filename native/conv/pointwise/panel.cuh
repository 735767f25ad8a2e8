// A tensor's rows in a stage, with a fixed number of channels.
#pragma once

#include "native/common/ring.cuh"
#include "native/conv/pointwise/layout.hpp"

namespace twinfuse::native::pointwise {

// Tensor cores truncate as they add, so the sums of this many rows go into rounded ones.
inline constexpr int kRowsInRun = 256;

// Who copies a panel, and how its rows are swizzled.
template <int kCount = kBlockThreads>
struct ForMatrixLoads {
  static constexpr int kThreads = kCount;
  template <int kPacks>
  __device__ static unsigned place(unsigned row, unsigned pack) {
    return swizzled<kPacks>(row, pack);
  }
};

// A thread copies the same Pack of several rows.
template <int kChannels, int kRows, class Block = ForMatrixLoads<>>
class Panel {
 public:
  static constexpr int kPacks = kChannels / kVector, kSize = kRows * kPacks;

  // It has `packs` of each row, and starts at that Pack of a stage. Zeros follow the last row, unless that
  // `repeats`.
  __device__ Panel(const Matrix& matrix, int tile, unsigned start, bool repeats, int packs = kPacks)
      : matrix_(matrix),
        pack_(threadIdx.x % kPacks < packs ? tile * packs + threadIdx.x % kPacks : matrix.packs),
        own_(start + Block::template place<kPacks>(thread() / kPacks, threadIdx.x % kPacks)),
        first_(pinned(matrix.first + min(pack_, matrix.packs - 1))),
        row_(pinned(thread() / kPacks)),
        repeats_(repeats) {}

  __device__ int pack() const { return pack_; }
  __device__ uint4* own(unsigned stage) const { return own_.in(stage); }

  __device__ __forceinline__ void copy(unsigned stage, int first_row, int rows) const {
    constexpr int kCopiedRows = Block::kThreads / kPacks;
    const int end = pack_ >= matrix_.packs ? 0 : (repeats_ ? rows + kRows : rows);
#pragma unroll
    for (int i = 0; i < kRows / kCopiedRows; ++i) {
      const int row = first_row + row_ + i * kCopiedRows;
      const Place own = own_.beside(Block::template place<kPacks>(i * kCopiedRows, 0) % kPacks);
      start_copy(own.in(stage) + i * Block::kThreads,
                 static_cast<const uint4*>(matrix_.data) +
                     (first_ + (repeats_ ? min(row, rows - 1) : row) * matrix_.pitch),
                 row < end);
    }
  }

 private:
  __device__ static unsigned thread() { return threadIdx.x % Block::kThreads; }

  const Matrix& matrix_;
  int pack_;
  Place own_;
  unsigned first_;
  int row_;
  bool repeats_;
};

}  // namespace twinfuse::native::pointwise
