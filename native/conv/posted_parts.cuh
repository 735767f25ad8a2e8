// Adding up the parts of a matrix product in the launch that makes them, which must be cooperative. A fence
// and a barrier behind the parts would cost as much as a second launch. So each block blanks its part ahead
// of time, the grid passes its barrier while it is still at work, and a reader then waits until no word is
// blank.
#pragma once

#include "native/common/mma.cuh"
#include "native/conv/partial_products.cuh"

namespace twinfuse::native {

inline constexpr unsigned kBlank = ~0U;  // A NaN.

// By `threads` of a block, of which this is `thread`.
__device__ inline void blank_part(Quad* part, unsigned quads, unsigned thread, unsigned threads) {
#pragma unroll 4
  for (unsigned i = thread; i < quads; i += threads)
    reinterpret_cast<uint4*>(part)[i] = {kBlank, kBlank, kBlank, kBlank};
}

// A NaN that looks blank becomes another, since its reader would wait for ever.
__device__ inline void post(Quad* to, const Quad& quad) {
  const auto bits = [&](int i) { return min(__float_as_uint(quad[i]), kBlank - 1); };
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits(0)), "r"(bits(1)),
               "r"(bits(2)), "r"(bits(3))
               : "memory");
}

__device__ inline void load_posted(const Quad* from, bool wanted, Quad& quad) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
      : "+f"(quad.values[0]), "+f"(quad.values[1]), "+f"(quad.values[2]), "+f"(quad.values[3])
      : "l"(from), "r"(int{wanted})
      : "memory");
}

__device__ inline bool has_blank(const Quad& quad) {
  const auto bits = [&](int i) { return __float_as_uint(quad[i]); };
  return max(max(bits(0), bits(1)), max(bits(2), bits(3))) == kBlank;
}

// A block adds up kPostedWidth Quads at a time.
inline constexpr unsigned kPostedWidth = 2 * kLineQuads, kPostedWays = gpu::kThreads / kPostedWidth,
                          kMostPostedParts = kPostedWays * kPartsAThread;

// Every thread must call it, once all parts have been blanked. It takes the start of shared memory, and calls
// writer.places(quad, i).write(total) for each element. The order of the additions is fixed.
template <class Writer>
__device__ __forceinline__ void add_posted_parts(const Parts& parts, const Writer& writer) {
  constexpr unsigned kElements = kPostedWidth * Quad::kSize;
  const unsigned way = threadIdx.x / kPostedWidth;
#pragma unroll 1
  for (unsigned first = blockIdx.x * kPostedWidth; first < parts.quads; first += gridDim.x * kPostedWidth) {
    const Quad* const from = parts.at(way, first + threadIdx.x % kPostedWidth);
    Quad loaded[kPartsAThread] = {};
    bool missing[kPartsAThread];
    const auto load = [&] {
#pragma unroll
      for (unsigned i = 0; i < kPartsAThread; ++i)
        load_posted(from + i * kPostedWays * parts.quads, missing[i], loaded[i]);
    };
#pragma unroll
    for (unsigned i = 0; i < kPartsAThread; ++i) missing[i] = way + i * kPostedWays < parts.count;
    load();
    auto places = writer.places(first + threadIdx.x % kElements / Quad::kSize, threadIdx.x % Quad::kSize);
    asm volatile("" : "+l"(places.first), "+l"(places.second));
    for (;;) {
      bool waits = false;
#pragma unroll
      for (unsigned i = 0; i < kPartsAThread; ++i) waits |= missing[i] = has_blank(loaded[i]);
      if (!__any_sync(~0U, waits)) break;
      load();
    }
#pragma unroll
    for (unsigned i = 1; i < kPartsAThread; ++i) loaded[0] += loaded[i];
    float* const shared = &shared_memory<float>();
    loaded[0].store(shared, threadIdx.x);
    __syncthreads();
    static_assert(kElements + kMostPostedParts <= gpu::kThreads);
    if (threadIdx.x < kElements) {
      float total = 0;
#pragma unroll
      for (unsigned each = 0; each < kPostedWays; ++each) total += shared[each * kElements + threadIdx.x];
      places.write(total);
    } else if (const unsigned part = threadIdx.x - kElements; parts.discarded && part < parts.count) {
#pragma unroll
      for (unsigned line = 0; line < kPostedWidth; line += kLineQuads)
        discard_line(parts.at(part, first + line));
    }
    __syncthreads();
  }
}

}  // namespace twinfuse::native
