// Adding up the parts of a matrix product, in a fixed order.
#pragma once

#include "native/common/sweep.cuh"

namespace twinfuse::native {

// One round takes two parts from each of 144 blocks.
inline constexpr unsigned kPartsAThread = 9, kMostWaysOfParts = 32;

// `ways` threads, a power of two, share the parts of each Quad.
template <class Writer>
__global__ void __launch_bounds__(gpu::kThreads)
    add_parts_kernel(const float* partial, int parts, unsigned ways, unsigned quads, Writer writer) {
  __shared__ Quad shared[gpu::kThreads];
  const unsigned width = gpu::kThreads / ways, quad = blockIdx.x * width + threadIdx.x % width;
  Quad total{};
  if (quad < quads) {
    in_flight_masked<kPartsAThread>(
        threadIdx.x / width, ways, parts,
        [&](unsigned part) { return Quad::load(partial + std::size_t{4} * part * quads, quad); },
        [&](const Quad& values, unsigned /*part*/) { total += values; });
  }
  total.store(shared, threadIdx.x);
  __syncthreads();
  if (threadIdx.x >= width || quad >= quads) return;
  for (unsigned way = 1; way < ways; ++way) total += Quad::load(shared, way * width + threadIdx.x);
  writer.write(quad, total);
}

// The workspace is [parts, quads]. Calls writer.write(quad, total) for each.
template <class Writer>
void add_parts(const Launch& launch, int parts, unsigned quads, const Writer& writer) {
  unsigned ways = 1;
  while (ways < kMostWaysOfParts && ways * kPartsAThread < static_cast<unsigned>(parts)) ways *= 2;
  start(launch, add_parts_kernel<Writer>, gpu::blocks_for(std::int64_t{quads} * ways, 1 << 30),
        static_cast<const float*>(launch.workspace), parts, ways, quads, writer);
}

}  // namespace twinfuse::native
