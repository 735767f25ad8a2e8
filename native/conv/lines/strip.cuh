// A warp's strip, and its lines in shared memory. A thread keeps to one Pack of two pixels, eight apart.
#pragma once

#include <algorithm>

#include "native/common/ring.cuh"
#include "native/conv/lines/before.cuh"
#include "native/conv/lines/form.cuh"

namespace twinfuse::native::lines {

static_assert(kWarps * 32 == gpu::kThreads);

inline constexpr int kLinePacks = kLinePixels * kSlabPacks, kHalfLine = kLinePacks / 2;
inline constexpr int kToNextPlane = kWarps * kLinePacks;

// A stage has a line of each plane for each warp: first the source's planes, then those of another tensor.
// With more copies under way, some multiprocessors starve the others, which then finish alone.
template <int kPlanes, int kMost = kPlanes == 1 ? 5 : 4>
struct Stages {
  static constexpr int kBytes = kPlanes * kToNextPlane * sizeof(uint4),
                       kCount = std::min(kMost, gpu::kPortableSharedBytes / kBytes),
                       kAllBytes = kCount * kBytes;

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

inline void launch_lines(void (*kernel)(Work), int shared_bytes, const Layout& layout, const Launch& launch) {
  start_large(launch, kernel, {dim3(layout.blocks_down, layout.blocks_across), gpu::kThreads, shared_bytes},
              Work{layout, launch});
}

// What this thread works on.
struct Share {
  __device__ explicit Share(const Layout& layout)
      : piece(blockIdx.y * kWarps + __shfl_sync(~0U, threadIdx.x / 32, 0)) {
    slab = blockIdx.x * layout.slabs.value() + layout.slabs.take_remainder(piece);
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

// What exists at a step.
struct Presence {
  bool line;       // It is not padding.
  bool pixels[2];  // This thread's.
};

// The op's prologue, if it has one. The padding stays zero.
template <class T, int kStride, Before kBefore>
class Prologue {
 public:
  __device__ explicit Prologue(const Work& work)
      : stage_(work.launch.op.prologue),
        scale_(constants(work, Port::kScale)),
        bias_(constants(work, Port::kBias)) {}

  // On a stage that the ring has handed out, so that the next copies are under way meanwhile.
  __device__ __forceinline__ void apply(uint4* own, const Presence& presence) {
    if constexpr (kBefore != Before::kNothing) {
      if (!presence.line) return;
#pragma unroll 1
      for (int plane = 0; plane < kStride * kStride; ++plane)
        normalize<T, kHalfLine>(own + plane * kToNextPlane, scale_, bias_, activation_of<kBefore>(stage_),
                                presence.pixels);
      __syncwarp();
    }
  }

 private:
  const core::Prologue& stage_;
  Pack<float, kVector> scale_, bias_;
};

}  // namespace twinfuse::native::lines
