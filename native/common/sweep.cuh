// One pass over a [rows, channels] tensor. A thread keeps to one Pack of channels, so per-channel values stay
// in registers, and the grid is as large as fits at once, so it moves through the tensor as one front.
#pragma once

#include "native/common/divisor.hpp"
#include "native/common/pack.cuh"

namespace twinfuse::native {

// A pass that starts where the one before it ended finds that part still in the L2 cache. Convolutions go
// forward.
enum class Direction { kForward, kReverse };

// Keeps the loads before it from being moved down to their uses, where each would wait for memory in turn.
// The assembler still moves them to save registers, unless the launch bounds give a number of blocks.
__device__ inline void issue_loads() { __syncwarp(__activemask()); }

// Calls use(load(step), step) for every `stride`th step below `end`, with several loads in flight.
template <unsigned kInFlight, class Load, class Use>
__device__ __forceinline__ void in_flight(unsigned step, unsigned stride, unsigned end, const Load& load,
                                          const Use& use) {
  for (; step + (kInFlight - 1) * stride < end; step += kInFlight * stride) {
    decltype(load(0U)) loaded[kInFlight];
#pragma unroll
    for (unsigned u = 0; u < kInFlight; ++u) loaded[u] = load(step + u * stride);
#pragma unroll
    for (unsigned u = 0; u < kInFlight; ++u) use(loaded[u], step + u * stride);
  }
#pragma unroll 1
  for (; step < end; step += stride) use(load(step), step);
}

// Likewise for a loop of a few steps, in which the last ones must not wait for memory one by one. It loads
// the first step of a batch again in the place of those that do not exist.
template <unsigned kInFlight, class Load, class Use>
__device__ __forceinline__ void in_flight_masked(unsigned step, unsigned stride, unsigned end,
                                                 const Load& load, const Use& use) {
#pragma unroll 1
  for (; step < end; step += kInFlight * stride) {
    decltype(load(0U)) loaded[kInFlight];
#pragma unroll
    for (unsigned u = 0; u < kInFlight; ++u)
      loaded[u] = load(step + u * stride < end ? step + u * stride : step);
    issue_loads();
#pragma unroll
    for (unsigned u = 0; u < kInFlight; ++u) {
      if (step + u * stride < end) use(loaded[u], step + u * stride);
    }
  }
}

// How a block's threads share a tensor: `lanes` of them across a row, and `slots` rows at a time. Each row of
// blocks has Packs of its own.
struct Columns {
  Columns() = default;
  Columns(std::int64_t packs_in_row, unsigned across)
      : packs(packs_in_row), slots(gpu::kThreads / across), lanes(across) {}

  __device__ unsigned slot() const { return lanes.quotient(threadIdx.x); }
  __device__ unsigned lane() const { return threadIdx.x - slot() * lanes.value(); }
  __device__ unsigned pack() const { return blockIdx.y * lanes.value() + lane(); }
  __device__ bool has_pack() const { return slot() < slots && pack() < packs; }
  // Of this thread's Pack in that row, in a tensor that may be a slice.
  template <class P>
  __device__ unsigned at(unsigned row, const core::Slice& slice = {}) const {
    return place_of<P>(slice, row, pack(), packs);
  }
  unsigned blocks_across() const { return (packs + lanes.value() - 1) / lanes.value(); }

  unsigned packs = 0, slots = 0;
  Divisor lanes;
};

struct Sweep : Columns {
  unsigned rows;
  Divisor pixels;  // Of an image.
  Direction direction;

  __device__ unsigned first() const { return blockIdx.x * slots + slot(); }
  __device__ unsigned stride() const { return gridDim.x * slots; }
  __device__ bool active() const { return has_pack() && first() < rows; }
  __device__ unsigned row(unsigned step) const {
    return direction == Direction::kReverse ? rows - 1 - step : step;
  }

  // Calls use(load(row), row) for each of this thread's rows.
  template <unsigned kInFlight = 4, class Load, class Use>
  __device__ __forceinline__ void run(const Load& load, const Use& use) const {
    in_flight<kInFlight>(
        first(), stride(), rows, [&](unsigned step) { return load(row(step)); },
        [&](const auto& loaded, unsigned step) { use(loaded, row(step)); });
  }

  // For a few rows, going forward.
  template <unsigned kInFlight, class Load, class Use>
  __device__ __forceinline__ void run_masked(const Load& load, const Use& use) const {
    in_flight_masked<kInFlight>(first(), stride(), rows, load, use);
  }
};

// At most a warp goes across a row. A part of a row has an even length, so that it ends with a sector.
inline Sweep sweep_over(const core::Geometry& shape, int width, Direction direction) {
  const auto packs = static_cast<unsigned>(shape.c / width), parts = (packs + 31) / 32;
  const unsigned lanes = parts == 1 ? packs : (packs + 2 * parts - 1) / (2 * parts) * 2;
  return {{packs, lanes}, static_cast<unsigned>(shape.rows()), Divisor(shape.h * shape.w), direction};
}

// Launches kernel(sweep, launch), and returns how many blocks share each channel.
template <class AnySweep>
unsigned launch_sweep(void (*kernel)(AnySweep, Launch), const AnySweep& sweep, const Launch& launch) {
  int resident = 0;
  gpu::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, gpu::kThreads, 0),
             "An occupancy query");
  const unsigned across = sweep.blocks_across();
  const unsigned room = launch.hardware.multiprocessors * std::min(resident, kMostBlocksPerMultiprocessor);
  const unsigned down =
      std::clamp((sweep.rows + sweep.slots - 1) / sweep.slots, 1U, std::max(room / across, 1U));
  start(launch, kernel, dim3(down, across), sweep, launch);
  return down;
}

// Over the op's input.
inline unsigned launch_sweep(void (*kernel)(Sweep, Launch), int width, Direction direction,
                             const Launch& launch) {
  return launch_sweep(kernel, sweep_over(launch.op.shape, width, direction), launch);
}

}  // namespace twinfuse::native
