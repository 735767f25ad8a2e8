// How a warp goes down its strip, a line at each step. The steps come in runs, and what they will meet is
// worked out ahead of each run, which leaves a step few instructions and no branch.
#pragma once

#include "native/conv/lines/strip.cuh"

namespace twinfuse::native::lines {

inline constexpr unsigned kRunSteps = 16;

// Calls begin(first step) for each run, and then step(i) with i from 0.
template <class Begin, class Step>
__device__ __forceinline__ void walk(const Layout& layout, const Begin& begin, const Step& step) {
#pragma unroll 1
  for (unsigned first = 0; first < layout.steps(); first += kRunSteps) {
    begin(first);
    const unsigned count = min(kRunSteps, layout.steps() - first);
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) step(i);
  }
}

// What exists at a step.
struct Presence {
  bool line;       // It is not padding.
  bool pixels[2];  // This thread's.
};

// With a border of 1, it has the lines and columns around the warp's own. Without one, the columns are a
// line's first 14 pixels.
template <int kBorder>
class Strip {
 public:
  // Nothing exists in the first `wait` steps.
  __device__ explicit Strip(const Layout& layout, int wait = 0) : layout_(layout), wait_(wait) {
    const Share share(layout);
    unsigned down = share.piece;
    const unsigned pixel = threadIdx.x % 32 / kSlabPacks;
    pack_ = share.pack();
    column_ = layout.strips.take_remainder(down) * kStripColumns + pixel - kBorder;
    const unsigned top = down * layout.warp_lines + 1 - kBorder,
                   lines = min(layout.warp_lines + 2 * kBorder, layout.lines - min(top, layout.lines));
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const bool exists = pack_ < layout.packs && column_ + 8 * i < layout.width &&
                          pixel + 8 * i < kStripColumns + 2 * kBorder;
      ends_[i] = pinned(exists ? wait + lines : 0);
    }
    // Two images are put in front, since it may start above the first.
    unsigned image = top - wait + 2 * layout.image_lines.value();
    line_ = layout.image_lines.take_remainder(image);
    row_ = (image - 2) * (layout.image_lines.value() - 1) + max(line_, 1U) - 1;
    begin(0);
  }

  // Of this thread's first Pack in a tensor with that stride. It may lie outside.
  __device__ int start(unsigned stride) const {
    return (row_ * stride * layout_.width + column_) * stride * layout_.packs + pack_;
  }

  __device__ __forceinline__ void begin(int first_step) {
    unsigned later = line_ + first_step + layout_.image_lines.value() - 1;
    const unsigned to_padding = layout_.image_lines.value() - 1 - layout_.image_lines.take_remainder(later);
    lines_ = ~shifted(layout_.padding_bits, to_padding);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pixels_[i] = pinned(lines_ & shifted(~0U, wait_ - first_step) & ~shifted(~0U, ends_[i] - first_step));
  }

  // It knows 32 steps from the run's first, so copies can be ahead.
  __device__ Presence at(unsigned step) const {
    const unsigned bit = 1U << step;
    return {(lines_ & bit) != 0, {(pixels_[0] & bit) != 0, (pixels_[1] & bit) != 0}};
  }

 private:
  __device__ static unsigned shifted(unsigned bits, int left) {
    return __funnelshift_lc(0, bits, max(left, 0));
  }

  const Layout& layout_;
  int wait_, ends_[2];  // Each pixel exists between these steps, but for the padding.
  unsigned row_, column_, pack_;
  unsigned line_;               // Within the image, at the first step. Zero is the padding.
  unsigned lines_, pixels_[2];  // A bit for each step.
};

// This thread's two Packs of a tensor's line, in each plane. It follows a Strip.
template <int kStride>
class Cursor {
 public:
  template <int kBorder>
  __device__ Cursor(const Layout& layout, const Strip<kBorder>& strip, void* tensor)
      : layout_(layout), first_(static_cast<uint4*>(tensor) + strip.start(kStride)) {}

  __device__ uint4* at(int plane, int pixel) const {
    return first_ + (plane / kStride * line() + (plane % kStride + 8 * kStride * pixel) * layout_.packs);
  }

  __device__ __forceinline__ void advance(const Presence& presence) {
    first_ += presence.line ? kStride * line() : 0;
  }

  // And advances. What does not exist becomes zero.
  __device__ __forceinline__ void copy(const Presence& presence, uint4* to) {
#pragma unroll
    for (int i = 0; i < 2 * kStride * kStride; ++i) {
      const int plane = i / 2, pixel = i % 2;
      start_copy<Fetch::kWholeLine>(to + plane * kToNextPlane + pixel * kHalfLine, at(plane, pixel),
                                    presence.pixels[pixel]);
    }
    advance(presence);
  }

 private:
  __device__ unsigned line() const { return kStride * layout_.width * layout_.packs; }

  const Layout& layout_;
  uint4* first_;
};

}  // namespace twinfuse::native::lines
