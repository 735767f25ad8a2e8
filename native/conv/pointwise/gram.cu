// x^T x and x's column sums, for few channels. One copy of x serves as both operands. The matrix is cut into
// squares of 16, and of two squares that mirror each other only one is computed.
#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kSide = 16, kSidePacks = kSide / kVector;

// A warp has two rows of squares, half the matrix apart. It goes right from the diagonal in each, wrapping
// around, so all warps do the same work on different channels.
template <int kChannels>
struct Squares {
  static constexpr int kAcross = kChannels / kSide, kHalf = kAcross / 2, kCount = kAcross + 1;
  static_assert(kHalf * Gram::teams(kChannels) == kWarps);

  // Of the warp's square i, counted from its first channel.
  __device__ static constexpr int row(int i) { return i <= kHalf ? 0 : kHalf; }
  __device__ static constexpr int column(int i) { return i <= kHalf ? i : i - 1; }

  __device__ static int team() { return threadIdx.x / 32 / kHalf; }
  __device__ static int place(int counted) { return (threadIdx.x / 32 % kHalf + counted) % kAcross; }

  // For each square, its left and right half. Then the two rows of squares, times ones.
  float sums[kCount + 1][2][4] = {};
};

template <int kChannels>
using Stage = Panel<kChannels, Gram::stage_rows(kChannels)>;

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
      x[i] = load_four_transposed(own.beside(S::place(i) * kSidePacks).in(stage) +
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

template <int kChannels>
__device__ __forceinline__ void store_part(const Squares<kChannels>& squares, int channels, void* workspace) {
  using S = Squares<kChannels>;
  const int lane = threadIdx.x % 32, part = blockIdx.x * Gram::teams(kChannels) + S::team();
  float* const matrix = static_cast<float*>(workspace) + part * channels * (channels + 1);
#pragma unroll
  for (int i = 0; i < 4 * S::kCount; ++i) {
    const int square = i / 4, row = S::place(S::row(square)) * kSide + i % 2 * 8 + lane / 4,
              column = S::place(S::column(square)) * kSide + i / 2 % 2 * 8 + lane % 4 * 2;
    if (row >= channels || column >= channels) continue;
    const float* const pair = squares.sums[square][i / 2 % 2] + i % 2 * 2;
    *reinterpret_cast<float2*>(matrix + row * channels + column) = {pair[0], pair[1]};
    if (S::row(square) == S::column(square)) continue;
    matrix[column * channels + row] = pair[0];
    matrix[(column + 1) * channels + row] = pair[1];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int channel = S::place(i / 2 * S::kHalf) * kSide + i % 2 * 8 + lane / 4;
    if (channel < channels && lane % 4 == 0)
      matrix[channels * channels + channel] = squares.sums[S::kCount][i / 2][i % 2 * 2];
  }
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kBlockThreads)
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
  Ring<kStages, Readers::kBlock, decltype(copy)> ring(Gram::kStageBytes, copy);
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
  store_part(totals, gram.x.packs * kVector, workspace);
}

template <class T>
auto kernel_for(const Gram& gram) {
  return gram.width == Gram::kNarrow ? gram_kernel<T, Gram::kNarrow> : gram_kernel<T, Gram::kWide>;
}

}  // namespace

void launch_gram_matrix(const Gram& gram, const Launch& launch) {
  start_large(launch,
              launch.op.dtype == DType::kF16 ? kernel_for<__half>(gram) : kernel_for<__nv_bfloat16>(gram),
              {gram.blocks, kBlockThreads, kStages * Gram::kStageBytes}, gram, launch.workspace);
}

}  // namespace twinfuse::native::pointwise
