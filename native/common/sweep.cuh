// One pass over a [rows, channels] tensor. A thread keeps to one Pack of channels, so per-channel values stay
// in registers, and the grid is as large as fits at once, so it moves through the tensor as one front.
#pragma once

#include "native/common/pack.cuh"

namespace twinfuse::native {

// A pass that starts where the one before it ended finds that part still in the L2 cache. Convolutions go
// forward.
enum class Direction { kForward, kReverse };

struct Sweep {
  unsigned rows;
  unsigned packs;  // In a row.
  unsigned lanes;  // Threads across a row: a power of two, at most a warp.
  Direction direction;

  __device__ unsigned pack() const { return blockIdx.y * lanes + threadIdx.x % lanes; }
  __device__ unsigned first() const { return (blockIdx.x * gpu::kThreads + threadIdx.x) / lanes; }
  __device__ bool active() const { return pack() < packs && first() < rows; }
  __device__ unsigned index(unsigned step) const {
    return (direction == Direction::kReverse ? rows - 1 - step : step) * packs + pack();
  }

  // Of the Pack at `index` of a dense tensor, in one that may be a slice.
  template <class P>
  __device__ unsigned place(const core::Slice& slice, unsigned index) const {
    return slice.pitch == 0 ? index : place_of<P>(slice, index / packs, pack(), packs);
  }

  // Calls use(load(index), index) for each of this thread's Packs, with several loads in flight.
  template <unsigned kInFlight = 4, class Load, class Use>
  __device__ void run(const Load& load, const Use& use) const {
    const unsigned stride = gridDim.x * gpu::kThreads / lanes;
    unsigned step = first();
    for (; step + (kInFlight - 1) * stride < rows; step += kInFlight * stride) {
      decltype(load(0U)) loaded[kInFlight];
#pragma unroll
      for (unsigned u = 0; u < kInFlight; ++u) loaded[u] = load(index(step + u * stride));
#pragma unroll
      for (unsigned u = 0; u < kInFlight; ++u) use(loaded[u], index(step + u * stride));
    }
#pragma unroll 1
    for (; step < rows; step += stride) use(load(index(step)), index(step));
  }
};

inline Sweep sweep_over(const core::Geometry& shape, int width, Direction direction) {
  Sweep sweep{static_cast<unsigned>(shape.rows()), static_cast<unsigned>(shape.c / width), 1, direction};
  while (sweep.lanes < std::min(sweep.packs, 32U)) sweep.lanes *= 2;
  return sweep;
}

// Launches kernel(sweep, launch), and returns how many blocks share each channel.
template <class AnySweep>
unsigned launch_sweep(void (*kernel)(AnySweep, Launch), const AnySweep& sweep, const Launch& launch) {
  int resident = 0;
  gpu::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, gpu::kThreads, 0),
             "An occupancy query");
  const unsigned across = (sweep.packs + sweep.lanes - 1) / sweep.lanes;
  const unsigned room = launch.multiprocessors * std::min(resident, kMostBlocksPerMultiprocessor);
  const unsigned down = gpu::blocks_for(std::int64_t{sweep.rows} * sweep.lanes, std::max(room / across, 1U));
  gpu::launch_kernel(kernel, dim3(down, across), "A kernel launch", launch.stream, sweep, launch);
  return down;
}

// Over the op's input.
inline unsigned launch_sweep(void (*kernel)(Sweep, Launch), int width, Direction direction,
                             const Launch& launch) {
  return launch_sweep(kernel, sweep_over(launch.op.shape, width, direction), launch);
}

}  // namespace twinfuse::native
