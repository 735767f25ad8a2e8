// Where a piece's lines and columns are in a tensor.
#pragma once

#include "native/common/ring.cuh"
#include "native/conv/lines/dense/layout.hpp"
#include "native/conv/lines/descent.cuh"

namespace twinfuse::native::lines::dense {

static_assert(kWarps * 32 == gpu::kThreads);

inline constexpr int kHaloedPixels = kLinePixels + 2;

// The kernels' argument.
struct Work {
  Layout layout;
  Launch launch;
};

inline void launch_dense(void (*kernel)(Work), int shared_bytes, const Layout& layout, const Launch& launch) {
  start_large(launch, kernel, {dim3(layout.groups, layout.parts), gpu::kThreads, shared_bytes},
              Work{layout, launch});
}

// Zeros in each stage, which stand for the pixels beside an image. They span all banks, so that a lane keeps
// to those of the pixel that it does not read.
inline constexpr int kZeroPacks = 8;

template <int kStages, int kStagePacks>
__device__ void store_zeros() {
  static_assert(kStagePacks % kZeroPacks == 0);
  const unsigned stage = threadIdx.x / kZeroPacks;
  if (stage < kStages)
    (&shared_memory<uint4>())[(stage + 1) * kStagePacks - kZeroPacks + threadIdx.x % kZeroPacks] = {};
}

template <int kStagePacks>
__device__ Place place_or_zeros(unsigned pack, bool exists) {
  return Place(exists ? pack : kStagePacks - kZeroPacks + pack % kZeroPacks);
}

// One of a strip's 16.
class Column {
 public:
  __device__ Column(const Layout& layout, unsigned strip, unsigned pixel)
      : layout_(layout), pixel_(pixel), stack_(strip * kLinePixels + pixel) {
    column_ = layout.pitch.take_remainder(stack_);
    stack_ = min(stack_, layout.stacks);
  }

  // Whether the image has a column that far to the right.
  __device__ bool has(int shift) const { return column_ + shift < layout_.width; }
  // The columns to a halo pixel that lies beside `count` from this one on. Zero if there is none.
  __device__ int to_halo(int count) const {
    return pixel_ == 0 && has(-1) ? -1 : pixel_ == kLinePixels - count && has(count) ? count : 0;
  }
  // The image's columns from this one on.
  __device__ int remaining() const { return layout_.width - column_; }

  // Those of its Stack. None if the image lacks the column.
  __device__ int lines() const {
    return has(0)
               ? min(layout_.stack_lines, layout_.all_lines - static_cast<int>(stack_) * layout_.stack_lines)
               : 0;
  }

  // Of this block's first Pack in a row of the Stack.
  __device__ unsigned index(unsigned row) const {
    return ((stack_ * layout_.stack_rows + row) * layout_.width + column_) * layout_.packs +
           blockIdx.x * kSlabPacks;
  }

 private:
  const Layout& layout_;
  unsigned pixel_, stack_, column_;
};

// That of kTeam neighbouring warps.
template <int kTeam>
struct Piece {
  __device__ explicit Piece(const Layout& layout)
      : team(__shfl_sync(~0U, threadIdx.x / (32 * kTeam), 0)), top(blockIdx.y * (kWarps / kTeam) + team) {
    strip = layout.strips.take_remainder(top);
    top = top * layout.lines + 1;
  }

  unsigned team, top, strip;
};

// A piece's lines, and kBorder more above and below, as far as the Stack goes. They start after `wait` steps.
template <int kBorder>
class Lines {
 public:
  __device__ Lines(const Layout& layout, int top, int stack_lines, int wait = 0)
      : layout_(layout),
        descent_(layout.stack, top - kBorder - wait),
        wait_(wait),
        end_(wait + min(static_cast<int>(layout.lines) + 2 * kBorder, stack_lines - (top - kBorder))) {
    begin(0);
  }

  __device__ unsigned first_row() const { return descent_.row(); }

  // It then knows 32 steps from the run's first, so copies can be ahead.
  __device__ __forceinline__ void begin(int first_step) {
    rows_ = descent_.lines(layout_.stack, first_step);
    own_ = pinned(rows_ & steps_between(wait_ - first_step, end_ - first_step));
  }

  __device__ bool has(unsigned step) const { return (own_ & 1U << step) != 0; }
  __device__ bool is_padding(unsigned step) const { return (rows_ & 1U << step) == 0; }
  // The Packs from that step's line to the next one's.
  __device__ unsigned advance(unsigned step) const { return is_padding(step) ? 0 : layout_.row_packs; }

 private:
  const Layout& layout_;
  Descent descent_;
  int wait_, end_;
  unsigned rows_, own_;  // A bit for each step.
};

}  // namespace twinfuse::native::lines::dense
