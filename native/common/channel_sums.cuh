// Adding up a Sweep's threads: within each block, then over the blocks. In f64, and in a fixed order.
#pragma once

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
  for (unsigned slot = 0; slot < columns.slots; ++slot) {
    const double2 part = shared[i][slot * columns.lanes.value() + columns.lane()];
    total = {total.x + part.x, total.y + part.y};
  }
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

// For a warp in which every fourth lane has the same Pack. The first four lanes store its sums at `to`,
// unless that is null.
template <class Sums>
__device__ __forceinline__ void store_warp_sums(const Sums (&sums)[kVector], double2* to) {
#pragma unroll
  for (int c = 0; c < kVector; ++c) {
    double2 total{sums[c].x, sums[c].y};
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      total = {total.x + __shfl_xor_sync(~0U, total.x, distance),
               total.y + __shfl_xor_sync(~0U, total.y, distance)};
    if (to != nullptr && threadIdx.x % 32 < 4) to[c] = total;
  }
}

// Each of a warp's loads touches 32 cache lines, so small blocks spread them over many multiprocessors.
inline constexpr int kFinishingWarps = 2;

// One warp a channel. Nearly all its time is spent waiting, so it has its loads under way together.
template <class Finisher, class... More>
__global__ void __launch_bounds__(32 * kFinishingWarps)
    finish_sums_kernel(const __grid_constant__ Launch launch, unsigned blocks, More... more) {
  constexpr unsigned kInFlight = 9;
  const auto channels = static_cast<unsigned>(launch.op.shape.c);
  const unsigned channel = blockIdx.x * kFinishingWarps + threadIdx.x / 32;
  if (channel >= channels) return;
  const Finisher finisher(launch, channel, more...);
  double2 total{0, 0};
  in_flight_masked<kInFlight>(
      threadIdx.x % 32, 32, blocks,
      [&](unsigned block) {
        return static_cast<const double2*>(launch.workspace)[block * channels + channel];
      },
      [&](double2 part, unsigned /*block*/) {
        total = {total.x + part.x, total.y + part.y};
      });
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    total.x += __shfl_xor_sync(~0U, total.x, distance);
    total.y += __shfl_xor_sync(~0U, total.y, distance);
  }
  if (threadIdx.x % 32 == 0) finisher.write(total);
}

// Calls Finisher(launch, channel, more...).write(total) for each channel.
template <class Finisher, class... More>
void finish_sums(const Launch& launch, unsigned blocks, const More&... more) {
  void (*const kernel)(Launch, unsigned, More...) = finish_sums_kernel<Finisher, More...>;
  start(launch, kernel, {ceil_div(launch.op.shape.c, kFinishingWarps), 32 * kFinishingWarps}, launch, blocks,
        more...);
}

}  // namespace twinfuse::native
