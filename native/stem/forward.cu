// The convolution of an image of at most four channels, as y[pixels, k] = x[pixels, taps * 4] w^T.
// One step of the product takes four taps. Lane t of a quad holds half of tap t / 2 and of tap t / 2 + 2.
#include "native/common/pivoted_sums.cuh"
#include "native/stem/tiles.cuh"

namespace twinfuse::native {
namespace stem {
namespace {

constexpr int kStepTaps = 4;
constexpr int kMostSteps = (kStemFilter * kStemFilter + kStepTaps - 1) / kStepTaps;
constexpr int kWarpRows = kTileSide / kWarps;
constexpr int kFragments = kTileChannels / 8;

struct ForwardShared {
  Patch patch;
  uint4 weights[kMostSteps][kFragments / 2][32];  // Two fragments for each lane.
  int2 tap_words[kMostSteps + 1][4];  // For each lane of a quad, from a window's start; -1 beyond the filter.
  unsigned zero;
};

// A warp's rows of the tile. The last index is 2 * (pixel g or g + 8) + (which channel of the pair).
using Results = float[kWarpRows][kFragments][4];

// The first of the two channels that lane t of a quad gets from a fragment. They are dealt so that four
// fragments give a lane 16 contiguous bytes, and a quad 64.
__device__ int channel_of(int fragment, int t) {
  return blockIdx.y * kTileChannels + fragment / kPairs * 32 + t * kVector + fragment % kPairs * 2;
}

__device__ int step_count(const Tiling& tiling) { return (tiling.r * tiling.s + kStepTaps - 1) / kStepTaps; }

__device__ void stage_filter(const Tiling& tiling, const unsigned short* w, ForwardShared& shared) {
  static_assert(kFragments == 2 * kWarps);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, taps = tiling.r * tiling.s;
#pragma unroll 4
  for (int step = 0; step < step_count(tiling); ++step) {
    const auto pair = [&](int fragment, int half) {
      const int tap = step * kStepTaps + 2 * half + lane % 4 / 2, c = lane % 2 * 2;
      const int k = channel_of(fragment, g / 2) + g % 2;
      const auto at = [&](int i) -> unsigned {
        return k < tiling.k && tap < taps && i < tiling.c ? __ldg(w + (k * taps + tap) * tiling.c + i) : 0;
      };
      return at(c) | at(c + 1) << 16;
    };
    shared.weights[step][warp][lane] = {pair(2 * warp, 0), pair(2 * warp, 1), pair(2 * warp + 1, 0),
                                        pair(2 * warp + 1, 1)};
  }
  if (const int step = threadIdx.x / 4; step <= kMostSteps) {
    const auto word = [&](int half) {
      const int tap = step * kStepTaps + 2 * half + lane % 4 / 2;
      return tap < taps ? 2 * (tap / tiling.s * tiling.shape.pitch + tap % tiling.s) + lane % 2 : -1;
    };
    shared.tap_words[step][lane % 4] = {word(0), word(1)};
  }
  if (threadIdx.x == 0) shared.zero = 0;
}

// Two channels under one tap, for each of a lane's pixels.
struct TapReader {
  const char* first;
  int down, across;  // In bytes.

  __device__ unsigned operator()(int row, int half) const {
    return *reinterpret_cast<const unsigned*>(first + row * down + half * across);
  }
};

template <class T>
__device__ void convolve(const Tiling& tiling, const ForwardShared& shared, Results& results) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int down = tiling.stride_h * tiling.shape.pitch * sizeof(uint2),
            beside = tiling.stride_w * sizeof(uint2);
  const char* window =
      reinterpret_cast<const char*>(shared.patch.slots) + warp * kWarpRows * down + lane / 4 * beside;
  // A tap beyond the filter reads zeros, because its zero weight would turn an Inf into a NaN.
  const auto reader = [&](int word) {
    return word >= 0 ? TapReader{window + word * 4, down, 8 * beside}
                     : TapReader{reinterpret_cast<const char*>(&shared.zero), 0, 0};
  };
  int2 words = shared.tap_words[0][lane % 4];
#pragma unroll 1
  for (int step = 0; step < step_count(tiling); ++step) {
    const TapReader early = reader(words.x), late = reader(words.y);
    words = shared.tap_words[step + 1][lane % 4];
    uint4 weights[kFragments / 2];
#pragma unroll
    for (int j = 0; j < kFragments / 2; ++j) weights[j] = shared.weights[step][j][lane];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const uint4 pixels{early(row, 0), early(row, 1), late(row, 0), late(row, 1)};
#pragma unroll
      for (int j = 0; j < kFragments / 2; ++j) {
        multiply_add<T>(results[row][2 * j], pixels, {weights[j].x, weights[j].y});
        multiply_add<T>(results[row][2 * j + 1], pixels, {weights[j].z, weights[j].w});
      }
    }
  }
}

__device__ void scale_and_activate(const Tiling& tiling, const Launch& launch, Results& results) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const int channel = min(channel_of(j, threadIdx.x % 4), tiling.k - 2);
    const float2 scale = launch.args.as<float2>(Port::kScale)[channel / 2];
    const float2 bias = launch.args.as<float2>(Port::kBias)[channel / 2];
#pragma unroll
    for (int i = 0; i < kWarpRows * 4; ++i) {
      float& value = results[i / 4][j][i % 4];
      value = i % 2 == 0 ? fmaf(value, scale.x, bias.x) : fmaf(value, scale.y, bias.y);
      if (launch.op.has_relu() && value <= 0) value = 0;
    }
  }
}

// Calls use(row, half, pixel) for this lane's pixels that lie in the output.
template <class Use>
__device__ void for_each_pixel(const Tiling& tiling, const Tile& tile, const Use& use) {
  const int top = tile.row + threadIdx.x / 32 * kWarpRows, left = tile.column + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < 2 * kWarpRows; ++i) {
    const int row = top + i / 2, column = left + i % 2 * 8;
    if (row < tiling.p && column < tiling.q)
      use(i / 2, i % 2, (tile.image * tiling.p + row) * tiling.q + column);
  }
}

template <class T>
__device__ void store(const Tiling& tiling, const Tile& tile, const Results& results, void* y) {
  for_each_pixel(tiling, tile, [&](int row, int half, unsigned pixel) {
#pragma unroll
    for (int first = 0; first < kFragments; first += kPairs) {
      Pairs pairs;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        pairs.values[j] = narrow<T>(results[row][first + j][2 * half], results[row][first + j][2 * half + 1]);
      }
      const int channel = channel_of(first, threadIdx.x % 4);
      if (channel < tiling.k) pairs.store(y, (pixel * tiling.k + channel) / kVector);
    }
  });
}

// Leaves each lane with kDistance of its first 2 * kDistance values, added to those of another lane.
template <int kDistance>
__device__ void fold_all(float (&values)[4 * kFragments]) {
#pragma unroll
  for (int i = 0; i < kDistance; ++i) values[i] = fold(values[i], values[kDistance + i], kDistance);
}

// Of y as it is stored, about the warp's first pixel of the tile. Quad g totals fragment g.
template <class T>
__device__ void add_moments(const Tiling& tiling, const Tile& tile, const Results& results,
                            double2 (&totals)[2]) {
  const int lane = threadIdx.x % 32;
  float2 pivots[kFragments];
  unsigned own = 0;
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const unsigned pair = __shfl_sync(~0U, narrow<T>(results[0][j][0], results[0][j][1]), lane % 4);
    pivots[j] = widen<T>(pair);
    if (j == lane / 4) own = pair;
  }
  float sums[4 * kFragments] = {};  // Of each channel's offsets, and of their squares.
  for_each_pixel(tiling, tile, [&](int row, int half, unsigned /*pixel*/) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const float2 y = widen<T>(narrow<T>(results[row][j][2 * half], results[row][j][2 * half + 1]));
      const float low = y.x - pivots[j].x, high = y.y - pivots[j].y;
      sums[4 * j] += low;
      sums[4 * j + 1] = fmaf(low, low, sums[4 * j + 1]);
      sums[4 * j + 2] += high;
      sums[4 * j + 3] = fmaf(high, high, sums[4 * j + 3]);
    }
  });
  fold_all<16>(sums);
  fold_all<8>(sums);
  fold_all<4>(sums);
  const int top = tile.row + threadIdx.x / 32 * kWarpRows;
  const int count = min(tiling.p - top, kWarpRows) * min(tiling.q - tile.column, kTileSide);
  if (count <= 0) return;
  const float2 pivot = widen<T>(own);
  const double2 low = raw_sums({sums[0], sums[1]}, pivot.x, count),
                high = raw_sums({sums[2], sums[3]}, pivot.y, count);
  totals[0] += low;
  totals[1] += high;
}

// With moments, the workspace becomes [blocks * kWarps, k] of double2.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    forward_kernel(const __grid_constant__ Tiling tiling, const __grid_constant__ Launch launch) {
  auto& shared = shared_memory<ForwardShared>();
  const bool moments = launch.op.moments() != core::Moments::kNone;
  Tile next = tiling.tile(blockIdx.x);
  tiling.fetch(next, shared.patch);
  stage_filter(tiling, launch.args.as<unsigned short>(Port::kW), shared);
  double2 totals[2] = {};
  for (unsigned index = blockIdx.x; index < tiling.count; index += gridDim.x) {
    const Tile tile = next;
    next = tiling.tile(index + gridDim.x);
    await_copies();
    __syncthreads();
    tiling.spread(tile, shared.patch);
    __syncthreads();
    if (index + gridDim.x < tiling.count) tiling.fetch(next, shared.patch);
    Results results = {};
    convolve<T>(tiling, shared, results);
    if (launch.op.epilogue.affine == core::Affine::kScaleBias) scale_and_activate(tiling, launch, results);
    store<T>(tiling, tile, results, launch.args[Port::kY]);
    if (moments) add_moments<T>(tiling, tile, results, totals);
  }
  const int channel = channel_of(threadIdx.x % 32 / 4, threadIdx.x % 4);
  if (!moments || channel >= tiling.k) return;
  double2* sums =
      static_cast<double2*>(launch.workspace) + (blockIdx.x * kWarps + threadIdx.x / 32) * tiling.k;
  sums[channel] = totals[0];
  sums[channel + 1] = totals[1];
}

PatchShape forward_patch(const core::Geometry& g) {
  const int slots = (kTileSide - 1) * g.stride_w + g.s;
  // A warp reads two taps of eight pixels. At this pitch modulo 16, the last tap of one filter row and the
  // first of the next fall on different banks.
  const int residue = g.s + (g.stride_w == 1 ? 7 : 0);
  return {(kTileSide - 1) * g.stride_h + g.r, slots, slots + ((residue - slots) & 15), 2};
}

}  // namespace
}  // namespace stem

std::size_t stem_forward_bytes(const core::Op& op, int multiprocessors) {
  if (op.moments() == core::Moments::kNone) return 0;
  return sizeof(double2) * stem::grid_for(op.shape, multiprocessors).x * stem::kWarps * op.shape.k;
}

void launch_stem_forward(const Launch& launch) {
  using namespace stem;
  const dim3 grid = grid_for(launch.op.shape, launch.hardware.multiprocessors);
  const auto kernel = launch.op.dtype == DType::kF16 ? forward_kernel<__half> : forward_kernel<__nv_bfloat16>;
  launch_tiles<ForwardShared>(kernel, grid, forward_patch(launch.op.shape), launch);
  if (launch.op.moments() != core::Moments::kNone) finish_statistics(launch, grid.x * kWarps);
}

}  // namespace twinfuse::native
