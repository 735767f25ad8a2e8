// A warp's strip, and its lines in shared memory. A thread keeps to one Pack of two pixels, eight apart.
#pragma once

#include <algorithm>

#include "native/common/ring.cuh"
#include "native/conv/lines/form.cuh"

namespace twinfuse::native::lines {

static_assert(kWarps * 32 == gpu::kThreads);

inline constexpr int kLinePacks = kLinePixels * kSlabPacks, kHalfLine = kLinePacks / 2;
inline constexpr int kToNextPlane = kWarps * kLinePacks;

// A stage has a line of each plane for each warp: first the source's planes, then those of another tensor.
template <int kPlanes>
struct Stages {
  static constexpr int kBytes = kPlanes * kToNextPlane * sizeof(uint4),
                       kCount = std::min(6, gpu::kPortableSharedBytes / kBytes), kAllBytes = kCount * kBytes;

  template <class Copy>
  __device__ static Ring<kCount, Readers::kWarp, Copy> ring(const Copy& copy) {
    return {kBytes, copy};
  }
};

template <class Taps>
inline constexpr int kToOther = (Taps::kSourcePlanes * kToNextPlane);

// The kernels' argument.
struct Work {
  Layout layout;
  Launch launch;
};

inline void launch_lines(void (*kernel)(Work), int shared_bytes, const Layout& layout, const Launch& launch,
                         int meetings = 1) {
  start_large(launch, kernel,
              {dim3(layout.blocks_across, layout.blocks_down, meetings), gpu::kThreads, shared_bytes},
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
  const unsigned pack = work.layout.form == Form::kFolded ? threadIdx.x % 2 : Share(work.layout).pack();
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

// This thread's two Packs of a line, in each plane.
template <int kStride>
struct Packs {
  __device__ unsigned at(int plane, int pixel) const {
    return first + plane / kStride * line + (plane % kStride + 8 * kStride * pixel) * packs;
  }

  // What does not exist becomes zero.
  __device__ __forceinline__ void copy(const void* tensor, uint4* to) const {
#pragma unroll
    for (int i = 0; i < 2 * kStride * kStride; ++i) {
      const int plane = i / 2, pixel = i % 2;
      start_copy<Fetch::kWholeLine>(to + plane * kToNextPlane + pixel * kHalfLine,
                                    static_cast<const uint4*>(tensor) + (exist[pixel] ? at(plane, pixel) : 0),
                                    exist[pixel]);
    }
  }

  unsigned first, packs, line;  // In the tensor: a place, and the sizes of a pixel and a line.
  bool exist[2];
};

// In a stage, the warp's line of the first plane starts at this Pack.
__device__ inline unsigned line_start() { return threadIdx.x / 32 * kLinePacks; }

// This thread's first Pack of that line.
__device__ inline Place own_place() {
  return Place(line_start() + swizzled<kSlabPacks>(threadIdx.x % 32 / kSlabPacks, threadIdx.x % kSlabPacks));
}

// What a warp multiplies of the source's line.
template <class Taps>
struct Windows {
  __device__ static Place shifted(int s) { return Place(line_start() + in_packs<kSlabPacks>(0, s)); }

  // For a column of the filter, a bundle of the target, and the phase of the source's row.
  __device__ const uint4* at(int s, int bundle, int phase, unsigned stage) const {
    const Reach across = Taps::across(s, bundle);
    return places[across.shift].beside(2 * Taps::source_bundle(s, bundle)).in(stage) +
           (phase * Taps::kSourceStride + across.source_phase) * kToNextPlane;
  }

  Place places[kSize] = {shifted(0), shifted(1), shifted(2)};
};

// Goes down the warp's strip, a line at each step. With a border of 1, it has the lines and columns around
// the warp's own. Without one, the columns are a line's first 14 pixels.
template <unsigned kBorder, int kStride>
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
    at_ = (row * kStride * layout_.width + column) * kStride * layout_.packs + pack;
  }

  // Call it once for each step.
  __device__ __forceinline__ Packs<kStride> next(unsigned step) {
    const bool real = line_ != 0;
    const Packs<kStride> packs{at_,
                               layout_.packs,
                               kStride * layout_.width * layout_.packs,
                               {real && step - wait_ < lines_[0], real && step - wait_ < lines_[1]}};
    if (real) at_ += kStride * packs.line;
    if (++line_ == layout_.image_lines.value()) line_ = 0;
    return packs;
  }

 private:
  const Layout& layout_;
  unsigned wait_, at_;
  unsigned line_;      // Within the image. Zero is the padding.
  unsigned lines_[2];  // That each pixel has.
};

// What a kernel knows of the prologue when it is compiled.
enum class Before { kNothing, kRelu, kAnything };

// The op's prologue, if it has one. The padding stays zero.
template <class T, int kStride, Before kBefore = Before::kAnything>
class Prologue {
 public:
  __device__ explicit Prologue(const Work& work)
      : stage_(work.launch.op.prologue),
        source_(work),
        scale_(constants(work, Port::kScale)),
        bias_(constants(work, Port::kBias)) {}

  __device__ __forceinline__ void apply(uint4* own, unsigned step) {
    if (kBefore == Before::kNothing || (kBefore == Before::kAnything && !stage_.affine)) return;
    const Packs<kStride> packs = source_.next(step);
#pragma unroll 1
    for (int plane = 0; plane < kStride * kStride; ++plane)
      normalize<T, kHalfLine>(
          own + plane * kToNextPlane, scale_, bias_,
          kBefore == Before::kRelu ? core::ActivationStage{Activation::kRelu} : stage_.activation,
          packs.exist);
  }

 private:
  const core::Prologue& stage_;
  Cursor<1, kStride> source_;
  Pack<float, kVector> scale_, bias_;
};

}  // namespace twinfuse::native::lines
