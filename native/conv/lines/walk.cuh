// Which pixels of its strip a thread meets at each step, and where they are in a tensor.
#pragma once

#include "native/conv/lines/descent.cuh"
#include "native/conv/lines/strip.cuh"

namespace twinfuse::native::lines {

inline constexpr unsigned kRunSteps = 16;

// With a border of 1, it has the lines and columns around the warp's own. Without one, the columns are a
// line's first 14 pixels.
template <int kBorder>
class Strip {
 public:
  // Nothing exists in the first `wait` steps, nor after as many more as the warp has lines, plus `extra`.
  __device__ explicit Strip(const Layout& layout, int wait = 0, unsigned extra = 2 * kBorder)
      : layout_(layout), wait_(wait) {
    const Share share(layout);
    unsigned down = share.piece;
    const unsigned pixel = threadIdx.x % 32 / kSlabPacks;
    pack_ = share.pack();
    column_ = layout.strips.take_remainder(down) * kStripColumns + pixel - kBorder;
    const unsigned top = down * layout.warp_lines + 1 - kBorder,
                   lines = min(layout.warp_lines + extra, layout.lines - min(top, layout.lines));
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const bool exists = pack_ < layout.packs && column_ + 8 * i < layout.width &&
                          pixel + 8 * i < kStripColumns + 2 * kBorder;
      ends_[i] = pinned(exists ? wait + lines : 0);
    }
    descent_ = Descent(layout.stack, top - wait);
    begin(0);
  }

  // Of this thread's first Pack in a tensor with that stride. It may lie outside.
  __device__ int start(unsigned stride) const {
    return (descent_.row() * stride * layout_.width + column_) * stride * layout_.packs + pack_;
  }

  __device__ __forceinline__ void begin(int first_step) {
    lines_ = descent_.lines(layout_.stack, first_step);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pixels_[i] = pinned(lines_ & steps_between(wait_ - first_step, ends_[i] - first_step));
  }

  // It knows 32 steps from the run's first, so copies can be ahead.
  __device__ Presence at(unsigned step) const {
    const unsigned bit = 1U << step;
    return {(lines_ & bit) != 0, {(pixels_[0] & bit) != 0, (pixels_[1] & bit) != 0}};
  }

 private:
  const Layout& layout_;
  int wait_, ends_[2];  // Each pixel exists between these steps, but for the padding.
  unsigned column_, pack_;
  Descent descent_;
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
