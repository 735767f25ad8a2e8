// Adding up a Sweep's threads: within each block, then over the blocks. In f64, and in a fixed order.
#pragma once

#include "native/common/sweep.cuh"

namespace twinfuse::native {

// Every thread of the block must call it. The workspace becomes [blocks, channels] of double2.
template <int kWidth>
__device__ void store_block_sums(const Sweep& sweep, double2 (&sums)[kWidth], void* workspace) {
  constexpr int kWarps = gpu::kThreads / 32;
  __shared__ double2 shared[kWarps][32 * kWidth];
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    for (unsigned distance = sweep.lanes; distance < 32; distance *= 2) {
      sums[i].x += __shfl_xor_sync(~0U, sums[i].x, distance);
      sums[i].y += __shfl_xor_sync(~0U, sums[i].y, distance);
    }
    if (lane < sweep.lanes) shared[threadIdx.x / 32][i * 32 + lane] = sums[i];
  }
  __syncthreads();
  const unsigned channels = sweep.packs * kWidth, channel = blockIdx.y * sweep.lanes * kWidth + threadIdx.x;
  if (threadIdx.x >= sweep.lanes * kWidth || channel >= channels) return;
  double2 total{0, 0};
  for (int warp = 0; warp < kWarps; ++warp) {
    const double2 part = shared[warp][threadIdx.x % kWidth * 32 + threadIdx.x / kWidth];
    total = {total.x + part.x, total.y + part.y};
  }
  static_cast<double2*>(workspace)[blockIdx.x * channels + channel] = total;
}

template <int kWidth>
__device__ void store_block_sums(const Sweep& sweep, const float (&first)[kWidth],
                                 const float (&second)[kWidth], void* workspace) {
  double2 sums[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums[i] = {first[i], second[i]};
  store_block_sums(sweep, sums, workspace);
}

// One warp a channel.
template <class Finish>
__global__ void __launch_bounds__(gpu::kThreads)
    finish_sums_kernel(const __grid_constant__ Launch launch, unsigned blocks) {
  const auto channels = static_cast<unsigned>(launch.op.shape.c);
  const unsigned channel = (blockIdx.x * gpu::kThreads + threadIdx.x) / 32;
  if (channel >= channels) return;
  double2 total{0, 0};
#pragma unroll 4
  for (unsigned block = threadIdx.x % 32; block < blocks; block += 32) {
    const double2 part = static_cast<const double2*>(launch.workspace)[block * channels + channel];
    total = {total.x + part.x, total.y + part.y};
  }
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    total.x += __shfl_xor_sync(~0U, total.x, distance);
    total.y += __shfl_xor_sync(~0U, total.y, distance);
  }
  if (threadIdx.x % 32 == 0) Finish::write(launch, channel, total);
}

// Calls Finish::write(launch, channel, total) for each channel.
template <class Finish>
void finish_sums(const Launch& launch, unsigned blocks) {
  gpu::launch_kernel(finish_sums_kernel<Finish>, gpu::blocks_for(launch.op.shape.c * 32, 1 << 30),
                     "A kernel launch", launch.stream, launch, blocks);
}

}  // namespace twinfuse::native
