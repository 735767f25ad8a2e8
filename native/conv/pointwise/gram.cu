// x^T x and x's column sums, for few channels. One copy of x serves as both operands. Of a block's warps, the
// last four multiply, and the two before them copy. The first two serve a launch that adds up its own parts.
#include <cooperative_groups.h>

#include "native/conv/pointwise/gram_squares.cuh"
#include "native/conv/posted_parts.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kCopyingThreads = 64, kFirstMultiplying = 2 * kCopyingThreads;
static_assert(gpu::kThreads == kFirstMultiplying + 32 * Gram::kMultiplyingWarps);

constexpr int kStageBytes = Gram::stage_rows(Gram::kWide) * Gram::kWide * 2,  // The same for kNarrow.
    kStageCount = 5;

template <class Copy>
using GramRing = Ring<kStageCount, Readers::kLastSixWarps, Copy>;

// Calls work(end) to take the block's steps up to `end`. In one launch, all warps meet three times: when the
// first two blank the block's part, when they tell the grid so, and when all blocks have. Earlier blanks
// would leave the L2 cache, and later ones would hold up the end.
template <bool kOneLaunch, class Work, class Blank>
__device__ __forceinline__ void in_phases(const Gram& gram, const Work& work, const Blank& blank) {
  if constexpr (kOneLaunch) {
    constexpr int kStepsAfterBlanking = 12, kStepsAfterTelling = 8;
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    cooperative_groups::grid_group::arrival_token token{};
#pragma unroll 1
    for (int phase = 0; phase < 3; ++phase) {
      const int left = phase == 0 ? kStepsAfterBlanking : phase == 1 ? kStepsAfterTelling : 0;
      work(gram.steps - left * gram.blocks);
      if (phase == 0) {
        __barrier_sync(0);
        blank();
      }
      if (phase == 1) token = grid.barrier_arrive();
    }
    grid.barrier_wait(static_cast<decltype(token)&&>(token));
  } else {
    work(gram.steps);
  }
}

template <int kChannels, bool kOneLaunch>
__device__ __forceinline__ void copy_rows(const Gram& gram) {
  constexpr int kRows = Gram::stage_rows(kChannels);
  const Panel<kChannels, kRows, ForMatrixLoads<kCopyingThreads>> panel(gram.x, 0, 0, false);
  int step = blockIdx.x, copied = step * kRows;
  const auto copy = [&](unsigned stage) {
    if (copied >= gram.rows) return;
    panel.copy(stage, copied, gram.rows);
    copied += gram.blocks * kRows;
  };
  GramRing<decltype(copy)> ring(kStageBytes, copy);
  const auto work = [&](int end) {
#pragma unroll 1
    for (; step < end; step += gram.blocks) ring.next();
  };
  in_phases<kOneLaunch>(gram, work, [] {});
}

template <int kChannels>
class Loader {
  using S = Squares<kChannels>;
  static constexpr int kPacks = kChannels / kVector, kTilePacks = S::kSide / kVector;

 public:
  __device__ Loader(unsigned team, unsigned warp) {
    const unsigned start = team * Gram::kTeamRows * kPacks;
#pragma unroll
    for (int i = 0; i < 2; ++i) own_[i] = Place(start + in_halves<kPacks>((2 * warp + i) * kTilePacks));
#pragma unroll
    for (int i = 0; i < S::kOthers; ++i)
      others_[i] = Place(start + in_packs<kPacks>(S::other_tile(warp, i) * kTilePacks));
  }

  __device__ __forceinline__ Operands<kChannels> load(unsigned stage, int row) const {
    Operands<kChannels> x;
#pragma unroll
    for (int i = 0; i < 2; ++i) x.own[i] = load_four_transposed(own_[i].in(stage) + row * kPacks);
#pragma unroll
    for (int i = 0; i < S::kOthers; ++i)
      x.others[i] = load_four_transposed(others_[i].in(stage) + row * kPacks);
    return x;
  }

 private:
  Place own_[2], others_[S::kOthers];
};

template <class T, int kChannels, bool kOneLaunch>
__device__ __forceinline__ void multiply_rows(const Gram& gram, Quad* parts) {
  using S = Squares<kChannels>;
  using Part = GramPart<kChannels>;
  const unsigned warp = (threadIdx.x - kFirstMultiplying) / 32, team = warp / S::kWarps;
  const Loader<kChannels> loader(team, warp % S::kWarps);
  const auto nothing = [](unsigned /*stage*/) {};
  GramRing<decltype(nothing)> ring(kStageBytes, nothing);
  S totals;
  int step = blockIdx.x;
  const auto work = [&](int end) {
#pragma unroll 1
    while (step < end) {
      S run;
#pragma unroll 1
      for (int i = 0; i < kRowsInRun / Gram::kTeamRows && step < end; ++i, step += gram.blocks) {
        const unsigned stage = ring.take();
        Operands<kChannels> x = loader.load(stage, 0);
#pragma unroll
        for (int row = 16; row < Gram::kTeamRows; row += 16) {
          const Operands<kChannels> next = loader.load(stage, row);
          multiply<T>(x, run);
          x = next;
        }
        multiply<T>(x, run);
      }
#pragma unroll
      for (int i = 0; i < 8 * (S::kCount + 1); ++i)
        totals.sums[i / 8][i / 4 % 2][i % 4] += run.sums[i / 8][i / 4 % 2][i % 4];
    }
  };
  in_phases<kOneLaunch>(gram, work, [] {});
  Part::pack(totals, parts + team * Part::kQuads,
             [](Quad* to, const Quad& quad) { kOneLaunch ? post(to, quad) : quad.store(to, 0); });
}

template <class T, int kChannels, bool kOneLaunch>
__global__ void __launch_bounds__(gpu::kThreads, 1)
    gram_kernel(const __grid_constant__ Gram gram, Parts parts, GramPart<kChannels> result) {
  constexpr unsigned kBlockQuads = Gram::teams(kChannels) * GramPart<kChannels>::kQuads;
  Quad* const own = parts.data + blockIdx.x * kBlockQuads;
  const unsigned warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (warp / (kCopyingThreads / 32) == 1) {
    copy_rows<kChannels, kOneLaunch>(gram);
  } else if (warp >= kFirstMultiplying / 32) {
    multiply_rows<T, kChannels, kOneLaunch>(gram, own);
  } else {
    const auto blank = [&] { blank_part(own, kBlockQuads, threadIdx.x, kCopyingThreads); };
    in_phases<kOneLaunch>(
        gram, [](int /*end*/) {}, blank);
  }
  if constexpr (kOneLaunch) {
    static_assert(GramPart<kChannels>::kQuads % kPostedWidth == 0 &&
                  Gram::kMostBlocksInOneLaunch <= kMostPostedParts);
    add_posted_parts({parts.data, parts.count, GramPart<kChannels>::kQuads, parts.discarded}, result);
  }
}

template <int kChannels, bool kOneLaunch>
void start_gram(const Gram& gram, const Launch& launch) {
  const int count = gram.blocks * Gram::teams(kChannels);
  const GramPart<kChannels> result{static_cast<unsigned>(gram.x.packs * kVector),
                                   launch.args.as<float>(Port::kProducts),
                                   launch.args.as<float>(Port::kSums)};
  gpu::Grid grid(gram.blocks, gpu::kThreads, kStageCount * kStageBytes);
  grid.cooperative = kOneLaunch;
  start_large(launch,
              launch.op.dtype == DType::kF16 ? gram_kernel<__half, kChannels, kOneLaunch>
                                             : gram_kernel<__nv_bfloat16, kChannels, kOneLaunch>,
              grid, gram, parts_in_workspace(launch, count, result.kQuads), result);
  if (!kOneLaunch) add_parts(launch, count, result.kQuads, result);
}

}  // namespace

void launch_gram_matrix(const Gram& gram, const Launch& launch) {
  if (gram.width == Gram::kNarrow) return start_gram<Gram::kNarrow, false>(gram, launch);
  gram.one_launch ? start_gram<Gram::kWide, true>(gram, launch)
                  : start_gram<Gram::kWide, false>(gram, launch);
}

}  // namespace twinfuse::native::pointwise
