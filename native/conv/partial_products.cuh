// Adding up the parts of a matrix product, in a fixed order.
#pragma once

#include <bit>

#include "native/common/sweep.cuh"

namespace twinfuse::native {

// One round takes two parts from each of 144 blocks.
inline constexpr unsigned kPartsAThread = 9, kMostWaysOfParts = 32;

inline constexpr unsigned kLineQuads = 128 / sizeof(Quad);  // Of the L2 cache.
static_assert(gpu::kThreads / kMostWaysOfParts % kLineQuads == 0, "A block reads whole lines.");

struct Parts {
  __device__ const Quad* at(unsigned part, unsigned quad) const {
    return data + std::size_t{part} * quads + quad;
  }

  const Quad* data;
  unsigned count, quads;
  int way_bits;    // 2^way_bits threads share the parts of each Quad.
  bool discarded;  // Once read, they leave the L2 cache, which would else write them to memory.
};

// From compute capability 8.0 on. The line's bytes are then undefined.
__device__ inline void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

template <class Writer>
__global__ void __launch_bounds__(gpu::kThreads, 1) add_parts_kernel(Parts parts, Writer writer) {
  __shared__ Quad shared[gpu::kThreads];
  const unsigned ways = 1U << parts.way_bits, width = gpu::kThreads >> parts.way_bits,
                 first = (threadIdx.x << parts.way_bits) / gpu::kThreads,
                 quad = blockIdx.x * width + (threadIdx.x & (width - 1)),
                 count = quad < parts.quads ? parts.count : 0;
  Quad total{};
  in_flight_masked<kPartsAThread>(
      first, ways, count, [&](unsigned part) { return Quad::load(parts.at(part, quad), 0); },
      [&](const Quad& values, unsigned /*part*/) { total += values; });
  total.store(shared, threadIdx.x);
  __syncthreads();
#pragma unroll 1
  for (unsigned part = first + quad % kLineQuads * ways; parts.discarded && part < count;
       part += kLineQuads * ways)
    discard_line(parts.at(part, quad / kLineQuads * kLineQuads));
  if (first != 0 || quad >= parts.quads) return;
#pragma unroll 4
  for (unsigned way = 1; way < ways; ++way) total += Quad::load(shared, way * width + threadIdx.x);
  writer.write(quad, total);
}

// The workspace is [parts, quads], and is spoiled. Calls writer.write(quad, total) for each.
template <class Writer>
void add_parts(const Launch& launch, int parts, unsigned quads, const Writer& writer) {
  unsigned ways = 1;
  while (ways < kMostWaysOfParts && ways * kPartsAThread < static_cast<unsigned>(parts)) ways *= 2;
  const bool whole_lines =
      quads % kLineQuads == 0 &&
      reinterpret_cast<std::uintptr_t>(launch.workspace) % (kLineQuads * sizeof(Quad)) == 0;
  start(launch, add_parts_kernel<Writer>, gpu::blocks_for(std::int64_t{quads} * ways, 1 << 30),
        Parts{static_cast<const Quad*>(launch.workspace), static_cast<unsigned>(parts), quads,
              std::countr_zero(ways), whole_lines && launch.hardware.has_mma()},
        writer);
}

}  // namespace twinfuse::native
