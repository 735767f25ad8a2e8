// Adding up the parts of a matrix product, in a fixed order.
#pragma once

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

  Quad* data;
  unsigned count, quads;
  bool discarded;  // Once read, they leave the L2 cache, which would else write them to memory.
};

inline Parts parts_in_workspace(const Launch& launch, int count, unsigned quads) {
  const bool whole_lines =
      quads % kLineQuads == 0 &&
      reinterpret_cast<std::uintptr_t>(launch.workspace) % (kLineQuads * sizeof(Quad)) == 0;
  return {static_cast<Quad*>(launch.workspace), static_cast<unsigned>(count), quads,
          whole_lines && launch.hardware.has_mma()};
}

// From compute capability 8.0 on. The line's bytes are then undefined.
__device__ inline void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

// kWays threads share the parts of each Quad.
template <unsigned kWays, class Writer>
__global__ void __launch_bounds__(gpu::kThreads, 1) add_parts_kernel(Parts parts, Writer writer) {
  constexpr unsigned kWidth = gpu::kThreads / kWays;
  __shared__ Quad shared[gpu::kThreads];
  const unsigned first = threadIdx.x / kWidth, quad = blockIdx.x * kWidth + threadIdx.x % kWidth,
                 count = quad < parts.quads ? parts.count : 0;
  const auto round = [&](unsigned part) {
    const Quad* const from = parts.at(part, quad);
    const unsigned stride = kWays * parts.quads;
    Quad loaded[kPartsAThread];
#pragma unroll
    for (unsigned i = 0; i < kPartsAThread; ++i)
      loaded[i] = part + i * kWays < count ? Quad::load(from, i * stride) : Quad{};
    issue_loads();
#pragma unroll
    for (unsigned i = 1; i < kPartsAThread; ++i) loaded[0] += loaded[i];
    return loaded[0];
  };
  Quad total = round(first);
  if constexpr (kWays == kMostWaysOfParts) {
#pragma unroll 1
    for (unsigned part = first + kPartsAThread * kWays; part < count; part += kPartsAThread * kWays)
      total += round(part);
  }
  total.store(shared, threadIdx.x);
  __syncwarp();  // A line is read by the lanes of one warp.
#pragma unroll 1
  for (unsigned part = first + quad % kLineQuads * kWays; parts.discarded && part < count;
       part += kLineQuads * kWays)
    discard_line(parts.at(part, quad / kLineQuads * kLineQuads));
  __syncthreads();
  if (first != 0 || quad >= parts.quads) return;
#pragma unroll
  for (unsigned way = 1; way < kWays; ++way) total += Quad::load(shared, way * kWidth + threadIdx.x);
  writer.write(quad, total);
}

// The workspace is [parts, quads], and is spoiled. Calls writer.write(quad, total) for each.
template <unsigned kWays = 1, class Writer>
void add_parts(const Launch& launch, int parts, unsigned quads, const Writer& writer) {
  if constexpr (kWays < kMostWaysOfParts) {
    if (1U * parts > kWays * kPartsAThread) return add_parts<2 * kWays>(launch, parts, quads, writer);
  }
  start(launch, add_parts_kernel<kWays, Writer>, gpu::blocks_for(std::int64_t{quads} * kWays, 1 << 30),
        parts_in_workspace(launch, parts, quads), writer);
}

}  // namespace twinfuse::native
