// How a warp goes down a Stack, a line at each step. The steps come in runs, and what they will meet is
// worked out ahead of each run, which leaves a step few instructions and no branch.
#pragma once

#include "native/conv/lines/layout.hpp"

namespace twinfuse::native::lines {

// Calls begin(first step) for each run, and then step(i) with i from 0.
template <unsigned kRun, class Begin, class Step>
__device__ __forceinline__ void walk(unsigned first, unsigned end, const Begin& begin, const Step& step) {
#pragma unroll 1
  for (; first < end; first += kRun) {
    begin(first);
    const unsigned count = min(kRun, end - first);
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) step(i);
  }
}

// A bit for each of 32 steps: those from `first` on. It may be negative, or over 31.
__device__ inline unsigned steps_from(int first, unsigned bits = ~0U) {
  return __funnelshift_lc(0, bits, max(first, 0));
}

__device__ inline unsigned steps_between(int first, int end) { return steps_from(first) & ~steps_from(end); }

class Descent {
 public:
  Descent() = default;

  // `top` is the line of the first step. It may lie up to two above the Stack.
  __device__ Descent(const Stack& stack, int top) {
    unsigned image = top + 2 * stack.image_lines.value();
    line_ = stack.image_lines.take_remainder(image);
    row_ = (image - 2) * (stack.image_lines.value() - 1) + max(line_, 1U) - 1;
  }

  // The first that it meets, counted over all images.
  __device__ unsigned row() const { return row_; }

  // A bit for each of 32 steps, which is set unless its line is padding.
  __device__ __forceinline__ unsigned lines(const Stack& stack, int first_step) const {
    const unsigned last = stack.image_lines.value() - 1;
    unsigned later = line_ + first_step + last;
    return ~steps_from(last - stack.image_lines.take_remainder(later), stack.padding_bits);
  }

 private:
  unsigned row_;
  unsigned line_;  // Within the image, at the first step. Zero is the padding.
};

}  // namespace twinfuse::native::lines
