#include <cub/block/block_reduce.cuh>

#include "gpu/launch.cuh"
#include "native/inspector_kernels.hpp"

namespace twinfuse::native {
namespace {

using core::ChannelSums;
using core::Tally;
using gpu::kThreads;

// A warp takes 32 neighbouring channels. The order of the atomics moves a sum by f64's rounding only.
__global__ void __launch_bounds__(kThreads)
    channel_sums_kernel(const __grid_constant__ core::Problem problem, ChannelSums* sums) {
  const std::int64_t c = std::int64_t{blockIdx.x} * 32 + threadIdx.x % 32, length = core::sum_length(problem);
  if (c >= core::sum_count(problem)) return;
  ChannelSums own;
  for (std::int64_t term = (blockIdx.y * kThreads + threadIdx.x) / 32; term < length;
       term += gridDim.y * kThreads / 32) {
    core::add_term(problem, term, c, own);
  }
#pragma unroll
  for (int slot = 0; slot < ChannelSums::kSlots; ++slot) {
    if (own.slots[slot] != 0) atomicAdd(&sums[c].slots[slot], own.slots[slot]);
  }
}

struct Merge {
  __device__ Tally operator()(Tally left, const Tally& right) const {
    left.merge(right);
    return left;
  }
};

__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ core::Scan scan, Tally* tallies) {
  using Reduce = cub::BlockReduce<Tally, kThreads>;
  __shared__ Reduce::TempStorage storage;
  Tally own;
  for (std::int64_t i = gpu::first_item(); i < scan.visits(); i += gpu::item_step()) scan.visit(i, own);
  own = Reduce(storage).Reduce(own, Merge{});
  if (threadIdx.x == 0) tallies[blockIdx.x] = own;
}

// A block shares the terms of one sample.
__global__ void __launch_bounds__(kThreads)
    sampling_kernel(const __grid_constant__ core::Sampling sampling, Tally* tallies) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ Reduce::TempStorage storage[2];
  const std::int64_t terms = core::term_count(sampling.scan.problem.op);
  Tally own;
  for (std::int64_t sample = blockIdx.x; sample < sampling.samples; sample += gridDim.x) {
    const std::int64_t element = sampling.element(sample);
    const core::ConvolutionTerms term(sampling.scan.problem, element);
    double sum = 0, squares = 0;
    for (std::int64_t t = threadIdx.x; t < terms; t += kThreads) {
      const double product = term(static_cast<int>(t));
      sum += product;
      squares += product * product;
    }
    sum = Reduce(storage[0]).Sum(sum);
    squares = Reduce(storage[1]).Sum(squares);
    if (threadIdx.x == 0) sampling.finish(element, sum, squares, own);
    __syncthreads();
  }
  if (threadIdx.x == 0) tallies[blockIdx.x] = own;
}

}  // namespace

void launch_task(const core::TrialData& task, Stream stream) {
  gpu::for_each(task, "The trial data kernel", stream);
}

void launch_task(const core::BiasVariance& task, Stream stream) {
  gpu::for_each(task, "The planted fault's kernel", stream);
}

void launch_channel_sums(const core::Problem& problem, ChannelSums* sums, Stream stream) {
  const auto across = static_cast<unsigned>((core::sum_count(problem) + 31) / 32);
  const dim3 grid(across, gpu::blocks_for(core::sum_length(problem), std::max(kMostTallies / across, 1U)));
  channel_sums_kernel<<<grid, kThreads, 0, gpu::cuda_stream(stream)>>>(problem, sums);
  gpu::check(cudaGetLastError(), "The channel sums kernel");
}

int launch_tallies(const core::Scan& scan, Tally* tallies, Stream stream) {
  const unsigned blocks = gpu::blocks_for(scan.visits(), kMostTallies);
  scan_kernel<<<blocks, kThreads, 0, gpu::cuda_stream(stream)>>>(scan, tallies);
  gpu::check(cudaGetLastError(), "The comparing kernel");
  return static_cast<int>(blocks);
}

int launch_tallies(const core::Sampling& sampling, Tally* tallies, Stream stream) {
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(sampling.samples, kMostTallies));
  sampling_kernel<<<blocks, kThreads, 0, gpu::cuda_stream(stream)>>>(sampling, tallies);
  gpu::check(cudaGetLastError(), "The sampling kernel");
  return static_cast<int>(blocks);
}

}  // namespace twinfuse::native
