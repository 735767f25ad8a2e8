// x^T x and x's column sums, for few channels. One copy of x serves as both operands. The matrix is cut into
// squares of 16, and of two squares that mirror each other only one is computed.
#include "native/conv/partial_products.cuh"
#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kSide = Gram::kSide, kSidePacks = kSide / kVector;
constexpr int kStageBytes = Gram::stage_rows(Gram::kWide) * Gram::kWide * 2,  // The same for kNarrow.
    kStageCount = gpu::kPortableSharedBytes / kStageBytes;

// A warp has two rows of squares, half the matrix apart. It goes right from the diagonal in each, wrapping
// around, so all warps do the same work on different channels.
template <int kChannels>
struct Squares {
  static constexpr int kAcross = kChannels / kSide, kHalf = Gram::team_warps(kChannels),
                       kCount = Gram::warp_squares(kChannels), kQuads = Gram::part_floats(kChannels) / 4;

  // Of the warp's square i, counted from its first channel.
  __device__ static constexpr int row(int i) { return i <= kHalf ? 0 : kHalf; }
  __device__ static constexpr int column(int i) { return i <= kHalf ? i : i - 1; }

  __device__ static int team() { return threadIdx.x / 32 / kHalf; }
  __device__ static int place(unsigned warp, int counted) { return (warp % kHalf + counted) % kAcross; }

  // For each square, its left and right half. Then the two rows of squares, times ones.
  float sums[kCount + 1][2][4] = {};
};

template <int kChannels>
using Stage = Panel<kChannels, Gram::stage_rows(kChannels), ForMatrixLoads<Gram::kThreads>>;

// `own` is the team's operand for the first 16 channels.
template <class T, int kChannels>
__device__ __forceinline__ void multiply(const Place& own, unsigned stage, Squares<kChannels>& squares) {
  using S = Squares<kChannels>;
  const unsigned ones = narrow<T>(1, 1);
#pragma unroll
  for (int row = 0; row < Gram::kTeamRows; row += 16) {
    uint4 x[S::kAcross];
#pragma unroll
    for (int i = 0; i < S::kAcross; ++i)
      x[i] = load_four_transposed(own.beside(S::place(threadIdx.x / 32, i) * kSidePacks).in(stage) +
                                  row * Stage<kChannels>::kPacks);
#pragma unroll
    for (int i = 0; i < S::kCount; ++i) {
      const uint4 left = x[S::row(i)], right = x[S::column(i)];
      multiply_add<T>(squares.sums[i][0], left, {right.x, right.z});
      multiply_add<T>(squares.sums[i][1], left, {right.y, right.w});
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) multiply_add<T>(squares.sums[S::kCount][i], x[i * S::kHalf], {ones, ones});
  }
}

// Adds up the teams. The part is [square, half, warp of a team, lane] of Quads.
template <int kChannels>
__device__ __forceinline__ void store_part(const Squares<kChannels>& squares, void* workspace) {
  using S = Squares<kChannels>;
  constexpr int kTeamThreads = 32 * S::kHalf;
  static_assert(Gram::teams(kChannels) * S::kQuads * sizeof(Quad) <= kStageCount * kStageBytes);
  Quad* const shared = &shared_memory<Quad>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < S::kQuads / kTeamThreads; ++i)
    Quad::of(squares.sums[i / 2][i % 2])
        .store(shared, S::team() * S::kQuads + i * kTeamThreads + threadIdx.x % kTeamThreads);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < S::kQuads / Gram::kThreads; ++i) {
    const unsigned quad = i * Gram::kThreads + threadIdx.x;
    Quad total = Quad::load(shared, quad);
#pragma unroll
    for (int team = 1; team < Gram::teams(kChannels); ++team)
      total += Quad::load(shared, team * S::kQuads + quad);
    total.store(workspace, blockIdx.x * S::kQuads + quad);
  }
}

// Puts a Quad of the added parts into the matrix, on both sides of its diagonal, or into the column sums.
template <int kChannels>
struct Mirror {
  __device__ void write(unsigned quad, const Quad& total) const {
    using S = Squares<kChannels>;
    const int lane = quad % 32, warp = quad / 32 % S::kHalf, half = quad / 32 / S::kHalf % 2,
              square = quad / 64 / S::kHalf;
    const bool of_ones = square == S::kCount;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row =
                    S::place(warp, of_ones ? half * S::kHalf : S::row(square)) * kSide + i / 2 * 8 + lane / 4,
                column = S::place(warp, S::column(square)) * kSide + half * 8 + lane % 4 * 2 + i % 2;
      if (row >= channels) continue;
      if (of_ones) {
        if (sums != nullptr && lane % 4 == 0 && i % 2 == 0) sums[row] = total[i];
      } else if (column < channels) {
        matrix[row * channels + column] = total[i];
        if (S::row(square) != S::column(square)) matrix[column * channels + row] = total[i];
      }
    }
  }

  int channels;
  float *matrix, *sums;
};

template <class T, int kChannels>
__global__ void __launch_bounds__(Gram::kThreads)
    gram_kernel(const __grid_constant__ Gram gram, void* workspace) {
  using S = Squares<kChannels>;
  const Stage<kChannels> panel(gram.x, 0, 0, false);
  constexpr int kPacks = Stage<kChannels>::kPacks;
  const Place own(S::team() * Gram::kTeamRows * kPacks + in_halves<kPacks>(0));
  int copied = blockIdx.x;
  const auto copy = [&](unsigned stage) {
    if (copied >= gram.steps) return;
    panel.copy(stage, copied * Gram::stage_rows(kChannels), gram.rows);
    copied += gram.blocks;
  };
  Ring<kStageCount, Readers::kBlock, decltype(copy)> ring(kStageBytes, copy);
  S totals;
#pragma unroll 1
  for (int step = blockIdx.x; step < gram.steps;) {
    S run;
#pragma unroll 1
    for (int i = 0; i < kRowsInRun / Gram::kTeamRows && step < gram.steps; ++i, step += gram.blocks)
      multiply<T>(own, ring.next([](unsigned /*stage*/) {}), run);
#pragma unroll
    for (int i = 0; i < 8 * (S::kCount + 1); ++i)
      totals.sums[i / 8][i / 4 % 2][i % 4] += run.sums[i / 8][i / 4 % 2][i % 4];
  }
  store_part(totals, workspace);
}

template <int kChannels>
void start_gram(const Gram& gram, const Launch& launch) {
  start_large(
      launch,
      launch.op.dtype == DType::kF16 ? gram_kernel<__half, kChannels> : gram_kernel<__nv_bfloat16, kChannels>,
      {gram.blocks, Gram::kThreads, kStageCount * kStageBytes}, gram, launch.workspace);
  add_parts(launch, gram.blocks, Squares<kChannels>::kQuads,
            Mirror<kChannels>{gram.x.packs * kVector, launch.args.as<float>(Port::kProducts),
                              launch.args.as<float>(Port::kSums)});
}

}  // namespace

void launch_gram_matrix(const Gram& gram, const Launch& launch) {
  gram.width == Gram::kNarrow ? start_gram<Gram::kNarrow>(gram, launch)
                              : start_gram<Gram::kWide>(gram, launch);
}

}  // namespace twinfuse::native::pointwise
