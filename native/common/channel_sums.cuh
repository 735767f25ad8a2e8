// Adding up a Sweep's threads: within each block, then over the blocks. In f64, and in a fixed order.
#pragma once

#include <bit>

#include "native/common/pivoted_sums.cuh"
#include "native/common/sweep.cuh"

namespace twinfuse::native {

template <int kWidth>
using BlockSums = double2[kWidth][gpu::kThreads];

// Every thread of the block must call it. The workspace becomes [blocks, channels] of double2.
template <int kWidth>
__device__ void store_block_sums(const Columns& columns, const double2 (&sums)[kWidth],
                                 BlockSums<kWidth>& shared, void* workspace) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) shared[i][threadIdx.x] = sums[i];
  __syncthreads();
  const unsigned i = columns.slot();
  if (i >= kWidth || columns.pack() >= columns.packs) return;
  double2 total{0, 0};
#pragma unroll 4
  for (unsigned slot = 0; slot < columns.slots; ++slot)
    total += shared[i][slot * columns.lanes.value() + columns.lane()];
  static_cast<double2*>(workspace)[(blockIdx.x * columns.packs + columns.pack()) * kWidth + i] = total;
}

template <int kWidth>
__device__ void store_block_sums(const Columns& columns, const double2 (&sums)[kWidth], void* workspace) {
  __shared__ BlockSums<kWidth> shared;
  store_block_sums(columns, sums, shared, workspace);
}

template <int kWidth>
__device__ void store_block_sums(const Columns& columns, const float (&first)[kWidth],
                                 const float (&second)[kWidth], void* workspace) {
  double2 sums[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums[i] = {first[i], second[i]};
  store_block_sums(columns, sums, workspace);
}

template <unsigned kSame>
inline constexpr int kLanesAlike = 1 << std::popcount(kSame);

// Lanes whose numbers differ only in the bits kSame have the same Pack. Together they store its sums at
// `to`, unless that is null.
template <unsigned kSame, class Sums, int kWidth>
__device__ __forceinline__ void store_warp_sums(const Sums (&sums)[kWidth], double2* to) {
  static_assert(kWidth % kLanesAlike<kSame> == 0);
  double2 own[kWidth];
#pragma unroll
  for (int c = 0; c < kWidth; ++c) own[c] = {sums[c].x, sums[c].y};
  // Each round halves a lane's channels.
  int width = kWidth;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if ((distance & kSame) == 0) continue;
    width /= 2;
    if (to != nullptr && (threadIdx.x & distance) != 0) to += width;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      if (c < width)
        own[c] = {fold(own[c].x, own[c + width].x, distance), fold(own[c].y, own[c + width].y, distance)};
    }
  }
#pragma unroll
  for (int c = 0; c < kWidth; ++c) {
    if (c < width && to != nullptr) to[c] = own[c];
  }
}

// Each of a warp's loads touches 32 cache lines, so small blocks spread them over many multiprocessors.
inline constexpr int kFewestFinishingWarps = 2, kMostFinishingWarps = 8;
inline constexpr unsigned kSumsInFlight = 9;

// A channel has `ways` warps: one, or the whole block. Nearly all their time is spent waiting, so they have
// their loads under way together. There are seldom more blocks than those loads cover.
template <class Finisher, class Given>
__global__ void __launch_bounds__(32 * kMostFinishingWarps, 1)
    finish_sums_kernel(const double2* sums, unsigned channels, unsigned blocks, unsigned ways,
                       const __grid_constant__ Given given) {
  const unsigned wanted = ways == 1 ? blockIdx.x * kFewestFinishingWarps + threadIdx.x / 32 : blockIdx.x,
                 channel = min(wanted, channels - 1), first = ways == 1 ? threadIdx.x % 32 : threadIdx.x;
  const auto* const all = sums + channel;
  const unsigned stride = 32 * ways;
  double2 total{0, 0}, parts[kSumsInFlight];
#pragma unroll
  for (unsigned i = 0; i < kSumsInFlight; ++i) {
    const unsigned block = first + i * stride;
    parts[i] = block < blocks ? all[block * channels] : double2{};
  }
  const Finisher finisher(given, channel);
  __syncthreads();  // Nothing less keeps the assembler from moving the loads down to their uses.
#pragma unroll 1
  for (unsigned block = first + kSumsInFlight * stride; block < blocks; block += stride)
    total += all[block * channels];
#pragma unroll
  for (const double2 part : parts) total += part;
  total = warp_sum(total);
  __shared__ double2 warps[kMostFinishingWarps];
  if (ways > 1) {
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
    __syncthreads();
  }
  if (first != 0 || wanted != channel) return;
#pragma unroll 1
  for (unsigned way = 1; way < ways; ++way) total += warps[way];
  finisher.write(total);
}

// Calls Finisher(given, channel).write(total) for each channel. The smaller `given` is, the sooner it starts.
template <class Finisher, class Given>
void finish_sums(const Launch& launch, std::int64_t channels, unsigned blocks, const Given& given) {
  const int ways = std::clamp(ceil_div(blocks, 32 * kSumsInFlight), 1, kMostFinishingWarps),
            warps = std::max(ways, kFewestFinishingWarps);
  start(launch, finish_sums_kernel<Finisher, Given>, {ceil_div(channels, warps / ways), 32 * warps},
        static_cast<const double2*>(launch.workspace), channels, blocks, ways, given);
}

}  // namespace twinfuse::native
