// A tensor's rows in a stage, with a fixed number of channels.
#pragma once

#include "native/common/ring.cuh"
#include "native/conv/pointwise/layout.hpp"

namespace twinfuse::native::pointwise {

// Tensor cores truncate as they add, so the sums of this many rows go into rounded ones.
inline constexpr int kRowsInRun = 256;

inline constexpr int kSchedulers = 4;  // Of a multiprocessor. A block's warps go to them in turn.

// A prologue in shared memory. If it `staggers` and has a ReLU, the last four of eight warps apply it to the
// next stage before they multiply, and the first four after. The two warps of a scheduler then take turns at
// its tensor core. `apply(stage, activation)` changes what this thread copied.
template <class Ring, class Apply>
class StaggeredPrologue {
 public:
  __device__ StaggeredPrologue(Ring& ring, const core::Prologue& prologue, bool staggers, const Apply& apply)
      : ring_(ring),
        apply_(apply),
        activation_(prologue.activation),
        is_early_(staggers && prologue.affine && activation_.function == Activation::kRelu &&
                  __shfl_sync(~0U, threadIdx.x / 32, 0) >= kSchedulers) {
    prepare_early();
  }

  // In the place of the ring's.
  __device__ __forceinline__ unsigned next() {
    if (!is_early_) ring_.prepare([&](unsigned stage) { apply_(stage, activation_); });
    const unsigned stage = ring_.take();
    prepare_early();
    return stage;
  }

 private:
  __device__ __forceinline__ void prepare_early() {
    if (is_early_) ring_.prepare([&](unsigned stage) { apply_(stage, {Activation::kRelu}); });
  }

  Ring& ring_;
  Apply apply_;
  const core::ActivationStage& activation_;
  bool is_early_;
};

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
        own_(start + Block::template place<kPacks>(threadIdx.x / kPacks, threadIdx.x % kPacks)),
        first_(pinned(matrix.first + min(pack_, matrix.packs - 1))),
        row_(pinned(threadIdx.x / kPacks)),
        repeats_(repeats) {}

  __device__ int pack() const { return pack_; }
  __device__ uint4* own(unsigned stage) const { return own_.in(stage); }

  __device__ __forceinline__ void copy(unsigned stage, int first_row, int rows) const {
    constexpr int kCopiedRows = Block::kThreads / kPacks;
    const int end = pack_ >= matrix_.packs ? 0 : (repeats_ ? rows + kRows : rows);
#pragma unroll
    for (int i = 0; i < kRows / kCopiedRows; ++i) {
      const int row = first_row + row_ + i * kCopiedRows;
      start_copy(own(stage) + i * Block::kThreads,
                 static_cast<const uint4*>(matrix_.data) + (first_ + min(row, rows - 1) * matrix_.pitch),
                 row < end);
    }
  }

 private:
  const Matrix& matrix_;
  int pack_;
  Place own_;
  unsigned first_;
  int row_;
  bool repeats_;
};

}  // namespace twinfuse::native::pointwise
