// The weight gradient for an image of at most four channels, as dw[k, taps * 4] = dy^T x[pixels, taps * 4].
// One step of the product takes a row of the tile. A warp keeps two neighbouring columns of the filter.
#include "native/stem/tiles.cuh"

namespace twinfuse::native {
namespace stem {
namespace {

constexpr int kFragments = kTileChannels / 16;
constexpr int kPixelChunks = kTileChannels / kVector;
constexpr int kSmallFilter = 3;
// Tensor cores truncate as they add, so their sums go to memory after this many tiles.
constexpr int kTilesInChain = 16;

// The filter is computed as if it were `side` taps square. Warps that it leaves over form more teams, which
// take turns at the rows.
struct Split {
  int side;

  __host__ __device__ constexpr int team_warps() const { return (side + 1) / 2; }
  __host__ __device__ constexpr int teams() const { return kWarps / team_warps(); }
  // A team's partial sums are [team_warps, side, kFragments, 32 lanes, 4].
  __host__ __device__ constexpr int floats() const { return team_warps() * side * kFragments * 32 * 4; }
};

Split split_for(const core::Geometry& g) {
  return {std::max(g.r, g.s) <= kSmallFilter ? kSmallFilter : kStemFilter};
}

// Chunk i of a pixel lies at i ^ (column % 8), so that eight pixels' chunks fall on different banks.
using DyTile = uint4[kTileSide][kTileSide][kPixelChunks];

struct GradientShared {
  DyTile dy[2];
  Patch patch;
};

// Leaves out the rows below the output, and writes zeros beside it.
__device__ void fetch_dy(const Tiling& tiling, const Tile& tile, const uint4* dy, DyTile& to) {
  static_assert(kThreads == kTileSide * kPixelChunks);
  const int column = threadIdx.x / kPixelChunks, chunk = threadIdx.x % kPixelChunks;
  const int chunks = tiling.k / kVector, own = blockIdx.y * kPixelChunks + chunk;
  const bool real = tile.column + column < tiling.q && own < chunks;
  if (real) dy += ((tile.image * tiling.p + tile.row) * tiling.q + tile.column + column) * chunks + own;
  const int step = real ? tiling.q * chunks : 0, rows = min(kTileSide, tiling.p - tile.row);
#pragma unroll 4
  for (int row = 0; row < rows; ++row)
    start_copy(&to[row][column][chunk ^ column % 8], dy + row * step, real);
}

template <class T, int kSide>
__device__ void accumulate(const Tiling& tiling, const Tile& tile, const DyTile& dy, const Patch& patch,
                           float (&sums)[kSide][kFragments][4]) {
  constexpr Split kSplit{kSide};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pitch = tiling.shape.pitch;
  const int first_tap = warp % kSplit.team_warps() * 2;
  const uint2* taps = patch.slots + 2 * (lane % 16 + first_tap / tiling.stride_w);
  // Beside the output x must be zero too, or dy's zeros would turn an Inf into a NaN.
  const auto mask = [&](int column) {
    const int remaining = tiling.q - tile.column - column;
    return remaining > 1 ? ~0U : (remaining == 1 ? 0xffffU : 0U);
  };
  const uint2 real{mask(lane % 4 * 2), mask(lane % 4 * 2 + 8)};
  const int rows = min(kTileSide, tiling.p - tile.row);
#pragma unroll 2
  for (int row = warp / kSplit.team_warps(); row < rows; row += kSplit.teams()) {
    uint4 gradients[kFragments];
    uint2 pixels[kSide];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      gradients[i] =
          load_four_transposed(&dy[row][lane / 16 * 8 + lane % 8][(2 * i + lane / 8 % 2) ^ lane % 8]);
    }
#pragma unroll
    for (int r = 0; r < kSide; ++r)
      pixels[r] = load_two_transposed(taps + (row * tiling.stride_h + r) * pitch);
#pragma unroll
    for (int r = 0; r < kSide; ++r) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        multiply_add<T>(sums[r][i], gradients[i], {pixels[r].x & real.x, pixels[r].y & real.y});
      }
    }
  }
}

template <int kSide>
__device__ void save(const float (&sums)[kSide][kFragments][4], bool add, void* workspace) {
  constexpr int kCount = kSide * kFragments;
  const unsigned warp = (blockIdx.y * gridDim.x + blockIdx.x) * kWarps + threadIdx.x / 32;
  float4* partial = static_cast<float4*>(workspace) + std::size_t{warp} * kCount * 32 + threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float* sum = sums[i / kFragments][i % kFragments];
    const float4 old = add ? partial[i * 32] : float4{};
    partial[i * 32] = {old.x + sum[0], old.y + sum[1], old.z + sum[2], old.w + sum[3]};
  }
}

// The workspace becomes [gridDim.y, gridDim.x * teams] partial sums.
template <class T, int kSide>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    partial_kernel(const __grid_constant__ Tiling tiling, const __grid_constant__ Launch launch) {
  auto& shared = shared_memory<GradientShared>();
  const uint4* dy = launch.args.as<uint4>(Port::kDy);
  unsigned index = blockIdx.x, buffer = 0;
  Tile next = tiling.tile(index);
  fetch_dy(tiling, next, dy, shared.dy[buffer]);
  tiling.fetch(next, shared.patch);
  for (bool add = false; index < tiling.count; add = true) {
    float sums[kSide][kFragments][4] = {};
#pragma unroll 1
    for (int link = 0; link < kTilesInChain && index < tiling.count; ++link, buffer ^= 1) {
      const Tile tile = next;
      index += gridDim.x;
      next = tiling.tile(index);
      await_copies();
      __syncthreads();
      if (index < tiling.count) fetch_dy(tiling, next, dy, shared.dy[buffer ^ 1]);
      tiling.spread(tile, shared.patch);
      __syncthreads();
      if (index < tiling.count) tiling.fetch(next, shared.patch);
      accumulate<T>(tiling, tile, shared.dy[buffer], shared.patch, sums);
    }
    save(sums, add, launch.workspace);
  }
}

// A block totals 32 neighbouring floats of all partial sums, in a fixed order.
__global__ void __launch_bounds__(gpu::kThreads)
    total_kernel(const __grid_constant__ Launch launch, Split split, unsigned partials) {
  constexpr int kShares = gpu::kThreads / 32;
  __shared__ float shares[kShares][32];
  const core::Geometry& g = launch.op.shape;
  const int at = blockIdx.x * 32 + threadIdx.x % 32, value = at % 4, lane = at / 4 % 32, fragment = at / 128;
  const int k = blockIdx.y * kTileChannels + fragment % kFragments * 16 + value / 2 * 8 + lane / 4;
  const int r = fragment / kFragments % split.side, column = lane % 4 * 2 + value % 2;
  const int s = fragment / kFragments / split.side * 2 + column / kStemChannels, c = column % kStemChannels;
  const float* first = static_cast<const float*>(launch.workspace) + at;
  float sum = 0;
#pragma unroll 8
  for (unsigned i = threadIdx.x / 32; i < partials; i += kShares) {
    sum += first[std::size_t{blockIdx.y * partials + i} * split.floats()];
  }
  shares[threadIdx.x / 32][threadIdx.x % 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || k >= g.k || r >= g.r || s >= g.s || c >= g.c) return;
  for (int share = 1; share < kShares; ++share) sum += shares[share][threadIdx.x];
  const std::int64_t element = ((k * g.r + r) * g.s + s) * g.c + c;
  if (launch.op.dtype == DType::kF16) {
    launch.args.as<__half>(Port::kDw)[element] = __float2half_rn(sum);
  } else {
    launch.args.as<__nv_bfloat16>(Port::kDw)[element] = __float2bfloat16_rn(sum);
  }
}

// ldmatrix needs the two taps under each output pixel on a 16-byte boundary.
PatchShape gradient_patch(const core::Geometry& g, Split split) {
  const int slots = 2 * (kTileSide + 2 * (split.team_warps() - 1) / g.stride_w);
  return {(kTileSide - 1) * g.stride_h + split.side, slots, slots, g.stride_w};
}

dim3 gradient_grid(const core::Geometry& g, const gpu::Hardware& hardware) {
  return grid_for(g, hardware.multiprocessors,
                  std::min(hardware.resident_blocks(sizeof(GradientShared)), kResidentBlocks));
}

template <class T>
auto partial_kernel_for(Split split) {
  return split.side == kSmallFilter ? partial_kernel<T, kSmallFilter> : partial_kernel<T, kStemFilter>;
}

}  // namespace
}  // namespace stem

std::size_t stem_weight_gradient_bytes(const core::Op& op, const gpu::Hardware& hardware) {
  const dim3 grid = stem::gradient_grid(op.shape, hardware);
  const stem::Split split = stem::split_for(op.shape);
  return sizeof(float) * grid.x * grid.y * split.teams() * split.floats();
}

void launch_stem_weight_gradient(const Launch& launch) {
  using namespace stem;
  const dim3 grid = gradient_grid(launch.op.shape, launch.hardware);
  const Split split = split_for(launch.op.shape);
  const auto kernel = launch.op.dtype == DType::kF16 ? partial_kernel_for<__half>(split)
                                                     : partial_kernel_for<__nv_bfloat16>(split);
  launch_tiles<GradientShared>(kernel, grid, gradient_patch(launch.op.shape, split), launch);
  start(launch, total_kernel, dim3(split.floats() / 32, grid.y), launch, split, grid.x * split.teams());
}

}  // namespace twinfuse::native
