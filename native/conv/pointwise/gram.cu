// x^T x and x's column sums, for few channels. One copy of x serves as both operands. The matrix is cut into
// squares of 16, and of two squares that mirror each other only one is computed.
#include "native/conv/partial_products.cuh"
#include "native/conv/pointwise/panel.cuh"
#include "native/conv/team_sums.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kSide = Gram::kSide, kSidePacks = kSide / kVector;
constexpr int kStageBytes = Gram::stage_rows(Gram::kWide) * Gram::kWide * 2,  // The same for kNarrow.
    kStageCount = 5;

// A warp has two neighbouring rows of squares, and goes right from the diagonal in each, wrapping around. The
// longer row reaches half way round. It is the upper one in the matrix's upper half, and else the lower one.
template <int kChannels>
struct Squares {
  static constexpr int kAcross = kChannels / kSide, kHalf = Gram::team_warps(kChannels),
                       kCount = Gram::warp_squares(kChannels), kColumns = kHalf + 2;

  // Of a warp's square i. The longer row is the first, and the rows share their first kHalf - 1 columns.
  __device__ static constexpr int own_row(int i) { return i <= kHalf ? 0 : 1; }
  __device__ static constexpr int own_column(int i) {
    return i <= kHalf ? i : i == kCount - 1 ? kColumns - 1 : i - kHalf - 1;
  }

  // Where those are in the matrix, for a warp of a team.
  __device__ static int row(int warp, int own) { return 2 * warp + (warp < kHalf / 2 ? own : 1 - own); }
  __device__ static int column(int warp, int own) {
    const bool upper = warp < kHalf / 2;
    const int right = own < kHalf ? own + 1 : own == kHalf ? (upper ? 0 : kHalf + 1) : (upper ? kHalf : 0);
    return (2 * warp + right) % kAcross;
  }

  // For each square, its left and right half. Then the two rows of squares, times ones.
  float sums[kCount + 1][2][4] = {};
};

// Each team has a ring of its own: with one barrier for all, no warp would multiply while the others wait.
template <int kChannels>
struct Team {
  static constexpr int kThreads = 32 * Gram::team_warps(kChannels);
  __device__ static unsigned number() { return threadIdx.x / kThreads; }
  __device__ static unsigned thread() { return threadIdx.x % kThreads; }
};

// Of 16 rows. Loading a channel both as a left and as a right operand costs less than moving registers.
template <int kChannels>
struct Operands {
  uint4 left[2], right[Squares<kChannels>::kColumns];
};

template <int kChannels>
class Loader {
  using S = Squares<kChannels>;
  static constexpr int kPacks = kChannels / kVector;

 public:
  __device__ explicit Loader(unsigned start) {
    const int warp = Team<kChannels>::thread() / 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) left_[i] = Place(start + in_halves<kPacks>(S::row(warp, i) * kSidePacks));
#pragma unroll
    for (int i = 0; i < S::kColumns; ++i)
      right_[i] = Place(start + in_packs<kPacks>(S::column(warp, i) * kSidePacks));
  }

  __device__ __forceinline__ Operands<kChannels> load(unsigned stage, int row) const {
    Operands<kChannels> x;
#pragma unroll
    for (int i = 0; i < 2; ++i) x.left[i] = load_four_transposed(left_[i].in(stage) + row * kPacks);
#pragma unroll
    for (int i = 0; i < S::kColumns; ++i)
      x.right[i] = load_four_transposed(right_[i].in(stage) + row * kPacks);
    return x;
  }

 private:
  Place left_[2], right_[S::kColumns];
};

template <class T, int kChannels>
__device__ __forceinline__ void multiply(const Operands<kChannels>& x, Squares<kChannels>& squares) {
  using S = Squares<kChannels>;
  const unsigned ones = narrow<T>(1, 1);
#pragma unroll
  for (int i = 0; i < S::kCount; ++i) {
    const uint4 left = x.left[S::own_row(i)], right = x.right[S::own_column(i)];
    multiply_add<T>(squares.sums[i][0], left, {right.x, right.y});
    multiply_add<T>(squares.sums[i][1], left, {right.z, right.w});
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) multiply_add<T>(squares.sums[S::kCount][i], x.left[i], {ones, ones});
}

// A thread has a Quad for each half of a square, and one of column sums, which four lanes have alike.
template <int kChannels>
using Sums = TeamSums<Gram::teams(kChannels), Gram::thread_quads(kChannels)>;

template <int kChannels>
__device__ __forceinline__ Quad quad_of(const Squares<kChannels>& squares, int i) {
  const auto& sums = squares.sums[i / 2];
  return i / 2 < squares.kCount ? Quad::of(sums[i % 2])
                                : Quad::of([&](int j) { return sums[j / 2][j % 2 * 2]; });
}

// Puts a Quad of the added parts into the matrix, on both sides of its diagonal, or into the column sums.
template <int kChannels>
struct Mirror {
  using S = Squares<kChannels>;

  __device__ void write(unsigned quad, const Quad& total) const {
    const int lane = quad % 32, warp = quad / 32 % S::kHalf, half = quad / 32 / S::kHalf % 2,
              square = quad / 64 / S::kHalf;
    if (square == S::kCount) return write_sums(warp, lane, total);
    const int top = S::row(warp, S::own_row(square)) * kSide,
              left = S::column(warp, S::own_column(square)) * kSide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + i / 2 * 8 + lane / 4, column = left + half * 8 + lane % 4 * 2 + i % 2;
      if (row >= channels || column >= channels) continue;
      matrix[row * channels + column] = total[i];
      if (top != left) matrix[column * channels + row] = total[i];
    }
  }

  __device__ void write_sums(int warp, int lane, const Quad& total) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = S::row(warp, i / 2) * kSide + i % 2 * 8 + lane / 4;
      if (sums != nullptr && lane % 4 == 0 && row < channels) sums[row] = total[i];
    }
  }

  int channels;
  float *matrix, *sums;
};

template <class T, int kChannels>
__global__ void __launch_bounds__(Gram::kThreads)
    gram_kernel(const __grid_constant__ Gram gram, void* workspace) {
  using S = Squares<kChannels>;
  using Own = Team<kChannels>;
  using Stage = Panel<kChannels, Gram::kTeamRows, ForMatrixLoads<Own::kThreads>>;
  static_assert(Gram::kTeamRows == 2 * 16);
  const unsigned start = Own::number() * Stage::kSize;
  const Stage panel(gram.x, 0, start, false);
  // Zeros follow the last row, so the operands can be loaded a step ahead.
  int copied = blockIdx.x * Gram::stage_rows(kChannels) + Own::number() * Gram::kTeamRows;
  const auto copy = [&](unsigned stage) {
    panel.copy(stage, copied, gram.rows);
    copied += gram.blocks * Gram::stage_rows(kChannels);
  };
  Ring<kStageCount, static_cast<Readers>(Own::kThreads), decltype(copy)> ring(kStageBytes, copy);
  const Loader<kChannels> loader(start);
  unsigned stage = ring.next();
  Operands<kChannels> upper = loader.load(stage, 0);
  S totals;
#pragma unroll 1
  for (int step = blockIdx.x; step < gram.steps;) {
    S run;
#pragma unroll 1
    for (int i = 0; i < kRowsInRun / Gram::kTeamRows && step < gram.steps; ++i, step += gram.blocks) {
      const Operands<kChannels> lower = loader.load(stage, 16);
      multiply<T>(upper, run);
      stage = ring.next();
      upper = loader.load(stage, 0);
      multiply<T>(lower, run);
    }
#pragma unroll
    for (int i = 0; i < 8 * (S::kCount + 1); ++i)
      totals.sums[i / 8][i / 4 % 2][i % 4] += run.sums[i / 8][i / 4 % 2][i % 4];
  }
  await_copies();
  static_assert(Sums<kChannels>::kSharedBytes <= kStageCount * kStageBytes);
  Sums<kChannels>::store([&](int i) { return quad_of(totals, i); }, workspace);
}

template <int kChannels>
void start_gram(const Gram& gram, const Launch& launch) {
  start_large(
      launch,
      launch.op.dtype == DType::kF16 ? gram_kernel<__half, kChannels> : gram_kernel<__nv_bfloat16, kChannels>,
      {gram.blocks, Gram::kThreads, kStageCount * kStageBytes}, gram, launch.workspace);
  add_parts(launch, gram.blocks, Sums<kChannels>::kPartQuads,
            Mirror<kChannels>{gram.x.packs * kVector, launch.args.as<float>(Port::kProducts),
                              launch.args.as<float>(Port::kSums)});
}

}  // namespace

void launch_gram_matrix(const Gram& gram, const Launch& launch) {
  gram.width == Gram::kNarrow ? start_gram<Gram::kNarrow>(gram, launch)
                              : start_gram<Gram::kWide>(gram, launch);
}

}  // namespace twinfuse::native::pointwise
