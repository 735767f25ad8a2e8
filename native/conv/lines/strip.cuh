// A warp's strip, and its lines in shared memory. A thread keeps to one Pack of two pixels, eight apart.
#pragma once

#include "native/common/ring.cuh"
#include "native/conv/lines/layout.hpp"

namespace twinfuse::native::lines {

static_assert(kWarps * 32 == gpu::kThreads);

inline constexpr int kLinePacks = kLinePixels * kSlabPacks, kHalfLine = kLinePacks / 2;
inline constexpr int kToOther = kWarps * kLinePacks;

// A stage has a line of the source for each warp. It may then have a line of another tensor for each.
__host__ __device__ constexpr int stage_bytes(int tensors) {
  return tensors * kWarps * kLinePacks * sizeof(uint4);
}
static_assert(kStages * stage_bytes(2) <= 99 << 10);  // All that compute capability 8.6 gives a block.

// The kernels' argument.
struct Work {
  Layout layout;
  Launch launch;
};

inline void launch_lines(void (*kernel)(Work), int tensors, const Layout& layout, const Launch& launch) {
  start_large(launch, kernel,
              {dim3(layout.blocks_across, layout.blocks_down), gpu::kThreads, kStages * stage_bytes(tensors)},
              Work{layout, launch});
}

// What this thread works on.
struct Share {
  __device__ explicit Share(const Layout& layout)
      : piece(blockIdx.x * kWarps + __shfl_sync(~0U, threadIdx.x / 32, 0)) {
    slab = blockIdx.y * layout.slabs.value() + layout.slabs.take_remainder(piece);
  }

  __device__ unsigned pack() const { return slab * kSlabPacks + threadIdx.x % kSlabPacks; }
  __device__ unsigned first_channel(int bundle) const { return (slab * kSlabBundles + bundle) * kBundle; }

  unsigned piece, slab;
};

// This thread's Pack of a port with a value for each channel. Zeros if there is none.
__device__ inline Pack<float, kVector> constants(const Work& work, Port port) {
  const unsigned pack = Share(work.layout).pack();
  const void* const data = work.launch.args[port];
  return data != nullptr && pack < work.layout.packs ? Pack<float, kVector>::load(data, pack)
                                                     : Pack<float, kVector>{};
}

// Of the filter's first tap between a channel of x and one of y. Negative if there is none. x and y have
// the same number of channels.
__device__ inline int filter_index(const Work& work, unsigned c, unsigned k) {
  const Divisor& group = work.layout.group;
  const unsigned inner = group.take_remainder(c);
  const bool joined = c == group.quotient(k) && k < work.layout.packs * kVector;
  return joined ? static_cast<int>(k * kTaps * group.value() + inner) : -1;
}

// This thread's two Packs of a line.
struct Packs {
  unsigned at[2];  // In the tensor.
  bool exist[2];

  // What does not exist becomes zero.
  __device__ __forceinline__ void copy(const void* tensor, uint4* to) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      start_copy<Fetch::kWholeLine>(to + i * kHalfLine,
                                    static_cast<const uint4*>(tensor) + (exist[i] ? at[i] : 0), exist[i]);
  }
};

// In a stage, the warp's line of the source starts at this Pack, and that of the other tensor kToOther later.
__device__ inline unsigned line_start() { return threadIdx.x / 32 * kLinePacks; }

// This thread's first Pack of the source's line.
__device__ inline Place own_place() {
  return Place(line_start() + swizzled<kSlabPacks>(threadIdx.x % 32 / kSlabPacks, threadIdx.x % kSlabPacks));
}

// What a warp multiplies of that line, for each column of the filter.
struct Windows {
  __device__ static Place shifted(int s) { return Place(line_start() + in_packs<kSlabPacks>(0, s)); }
  __device__ const uint4* at(int s, int bundle, unsigned stage) const {
    return places[s].beside(2 * bundle).in(stage);
  }

  Place places[kSize] = {shifted(0), shifted(1), shifted(2)};
};

// Goes down the warp's strip, a line at each step. With a border of 1, it has the lines and columns around
// the warp's own. Without one, the columns are a line's first 14 pixels.
template <unsigned kBorder>
class Cursor {
 public:
  // It gives nothing for the first `wait` steps.
  __device__ explicit Cursor(const Work& work, unsigned wait = 0) : layout_(work.layout), wait_(wait) {
    const Share share(layout_);
    unsigned down = share.piece;
    const unsigned pixel = threadIdx.x % 32 / kSlabPacks, pack = share.pack(),
                   column = layout_.strips.take_remainder(down) * kStripColumns + pixel - kBorder,
                   top = down * layout_.warp_lines + 1 - kBorder;
    const unsigned lines = min(layout_.warp_lines + 2 * kBorder, layout_.lines - min(top, layout_.lines));
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const bool exists = pack < layout_.packs && column + 8 * i < layout_.width &&
                          pixel + 8 * i < kStripColumns + 2 * kBorder;
      lines_[i] = pinned(exists ? lines : 0);
    }
    // Two images are put in front, since it may start above the first.
    unsigned image = top - wait + 2 * layout_.image_lines.value();
    line_ = layout_.image_lines.take_remainder(image);
    const unsigned row = (image - 2) * (layout_.image_lines.value() - 1) + max(line_, 1U) - 1;
    at_ = (row * layout_.width + column) * layout_.packs + pack;
  }

  // Call it once for each step.
  __device__ __forceinline__ Packs next(unsigned step) {
    const bool real = line_ != 0;
    const Packs packs{{at_, at_ + 8 * layout_.packs},
                      {real && step - wait_ < lines_[0], real && step - wait_ < lines_[1]}};
    if (real) at_ += layout_.width * layout_.packs;
    if (++line_ == layout_.image_lines.value()) line_ = 0;
    return packs;
  }

 private:
  const Layout& layout_;
  unsigned wait_, at_;
  unsigned line_;      // Within the image. Zero is the padding.
  unsigned lines_[2];  // That each pixel has.
};

// The op's prologue, if it has one. The padding stays zero.
template <class T>
class Prologue {
 public:
  __device__ explicit Prologue(const Work& work)
      : stage_(work.launch.op.prologue),
        source_(work),
        scale_(constants(work, Port::kScale)),
        bias_(constants(work, Port::kBias)) {}

  __device__ __forceinline__ void apply(uint4* own, unsigned step) {
    if (stage_.affine)
      normalize<T, kHalfLine>(own, scale_, bias_, stage_.activation, source_.next(step).exist);
  }

 private:
  const core::Prologue& stage_;
  Cursor<1> source_;
  Pack<float, kVector> scale_, bias_;
};

}  // namespace twinfuse::native::lines
