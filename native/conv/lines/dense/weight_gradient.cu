// Two warps share a piece, and each has one bundle of x against all of dy. It is dy that is shifted, so a
// value of x reaches one lane once, and passes through the prologue in its registers.
#include "native/common/left_prologue.cuh"
#include "native/conv/lines/before.cuh"
#include "native/conv/lines/dense/piece.cuh"
#include "native/conv/partial_products.cuh"
#include "native/conv/team_sums.cuh"

namespace twinfuse::native::lines::dense {
namespace {

constexpr int kStages = 7, kTeams = kWarps / kTeamWarps, kTeamThreads = 32 * kTeamWarps;
constexpr unsigned kRunSteps = 32 - kStages;

// In a stage, a team has its line of x and then that of dy, with the halo.
constexpr int kToDy = kLinePixels * kSlabPacks, kTeamPacks = kToDy + kHaloedPixels * kSlabPacks,
              kStagePacks = kTeams * kTeamPacks + kZeroPacks;

// A thread's, for each tap and Pack of dy's channels. The rows are x's channels.
constexpr int kThreadQuads = kTaps * kSlabPacks;
using Gradient = float[kThreadQuads][4];
using Sums = TeamSums<kTeams, kThreadQuads>;

constexpr int kSharedBytes = std::max<int>(kStages * kStagePacks * sizeof(uint4), Sums::kSharedBytes);
static_assert(kSharedBytes <= gpu::kPortableSharedBytes);

constexpr int kWindowOperands = kSize * kSlabBundles;  // For each column of the filter and bundle of dy.

// With one of those. x's lines are in the order of the window's rows.
template <class T>
__device__ __forceinline__ void multiply(const uint4 (&x)[kSize], uint4 dy, int operand, Gradient& gradient) {
#pragma unroll
  for (int r = 0; r < kSize; ++r) {
    const int first = 2 * (r * kWindowOperands + operand);
    multiply_add<T>(gradient[first], x[r], {dy.x, dy.y});
    multiply_add<T>(gradient[first + 1], x[r], {dy.z, dy.w});
  }
}

// Puts a Quad of the added parts into dw.
template <class T>
struct Scatter {
  __device__ void write(unsigned quad, const Quad& total) const {
    const unsigned group = quad / Sums::kPartQuads, own = quad / kTeamThreads % kThreadQuads,
                   lane = quad % 32, k = group * kGroup + own % kSlabPacks * kVector + lane % 4 * 2,
                   c = quad / 32 % kTeamWarps * kBundle + lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      dw[((k + i % 2) * kTaps + own / kSlabPacks) * kGroup + c + i / 2 * kVector] = static_cast<T>(total[i]);
  }

  T* dw;
};

template <class T, Before kBefore>
__global__ void __launch_bounds__(gpu::kThreads) weight_gradient_kernel(const __grid_constant__ Work work) {
  const Layout& layout = work.layout;
  const Piece<kTeamWarps> piece(layout);
  const unsigned lane = threadIdx.x % 32, pixel = threadIdx.x % kTeamThreads / kSlabPacks,
                 pack = lane % kSlabPacks, line = piece.team * kTeamPacks;
  const auto in_dy = [&](unsigned column, unsigned own) {
    return line + kToDy + swizzled<kSlabPacks>(column + 1, own);
  };
  const unsigned bundle = threadIdx.x / 32 % kTeamWarps;
  const LeftPrologue<T> prologue(work.launch, blockIdx.x * kGroup + bundle * kBundle,
                                 kBefore != Before::kNothing);

  const Column column(layout, piece.strip, pixel);
  Lines<0> x_lines(layout, piece.top, layout.stack_lines);
  Lines<1> dy_lines(layout, piece.top, column.lines());
  const int to_halo = column.to_halo(1);
  const Place own_x(line + swizzled<kSlabPacks>(pixel, pack)), own_dy(in_dy(pixel, pack)),
      halo(in_dy(pixel + to_halo, pack));
  // Beyond the tensor, dy is zero and x repeats its last pixel: the prologue could make an Inf of a zero.
  const unsigned last = pinned(layout.end - layout.packs + blockIdx.x * kSlabPacks + pack),
                 halo_packs = pinned(to_halo * layout.packs);
  unsigned from_x = column.index(x_lines.first_row()) + pack,
           from_dy = column.index(dy_lines.first_row()) + pack, copied = 0;
  const auto copy = [&](unsigned stage) {
    const uint4* const x = work.launch.args.as<uint4>(Port::kX);
    const uint4* const dy = work.launch.args.as<uint4>(Port::kDy);
    const bool exists = dy_lines.has(copied);
    start_copy<Fetch::kWholeLine>(own_x.in(stage), x + min(from_x, last), x_lines.has(copied));
    start_copy<Fetch::kWholeLine>(own_dy.in(stage), dy + from_dy, exists);
    if (halo_packs != 0) start_copy(halo.in(stage), dy + (from_dy + halo_packs), exists);
    from_x += x_lines.advance(copied);
    from_dy += dy_lines.advance(copied++);
  };
  Ring<kStages, Readers::kTwoWarps, decltype(copy)> ring(kStagePacks * sizeof(uint4), copy);
  store_zeros<kStages, kStagePacks>();
  const Place left(line + in_halves<kSlabPacks>(2 * bundle));
  const auto shifted = [&](int s) {
    const unsigned row = lane % kLinePixels;
    return place_or_zeros<kStagePacks>(in_dy(row + 1 - s, lane / kLinePixels),
                                       Column(layout, piece.strip, row).has(1 - s));
  };
  const Place windows[kSize] = {shifted(0), shifted(1), shifted(2)};
  __syncthreads();

  // Without a branch, so that the prologue can run between the products.
  const auto load_x = [&](unsigned stage, unsigned step) {
    const uint4 raw = load_four_transposed(left.in(stage));
    if (kBefore == Before::kNothing) return raw;
    const uint4 x = prologue.apply(activation_of<kBefore>(work.launch.op.prologue), raw);
    const unsigned mask = pinned(x_lines.has(step) ? ~0U : 0);
    return uint4{x.x & mask, x.y & mask, x.z & mask, x.w & mask};
  };
  const auto load_dy = [&](unsigned stage, int i) {
    return load_four_transposed(windows[i / kSlabBundles].beside(i % kSlabBundles * 2).in(stage));
  };

  // Each operand is loaded a step ahead, as soon as its registers are free.
  const unsigned first_stage = ring.next();
  uint4 x[kSize] = {{}, {}, load_x(first_stage, 0)}, dy[kWindowOperands];
#pragma unroll
  for (int i = 0; i < kWindowOperands; ++i) dy[i] = load_dy(first_stage, i);
  Gradient gradient = {};
  const auto begin = [&](unsigned first_step) {
    x_lines.begin(first_step);
    dy_lines.begin(first_step);
    copied = kStages;
  };
  walk<kRunSteps>(0, layout.lines + kLag, begin, [&](unsigned step) {
    multiply<T>(x, dy[0], 0, gradient);
    const unsigned stage = ring.next();
    const uint4 next_x = load_x(stage, step + 1);
#pragma unroll
    for (int i = 0; i < kWindowOperands; ++i) {
      if (i > 0) multiply<T>(x, dy[i], i, gradient);
      dy[i] = load_dy(stage, i);
    }
    x[0] = x[1];
    x[1] = x[2];
    x[2] = next_x;
  });
  await_copies();
  Sums::store([&](int i) { return Quad::of(gradient[i]); }, work.launch.workspace);
}

template <class T>
void start_both(const Layout& layout, const Launch& launch) {
  launch_dense(with_before(launch.op.prologue, [](auto before) { return weight_gradient_kernel<T, before>; }),
               kSharedBytes, layout, launch);
  add_parts(launch, layout.parts, layout.groups * Sums::kPartQuads, Scatter<T>{launch.args.as<T>(Port::kDw)});
}

}  // namespace

void launch_weight_gradient(const Layout& layout, const Launch& launch) {
  launch.op.dtype == DType::kF16 ? start_both<__half>(layout, launch)
                                 : start_both<__nv_bfloat16>(layout, launch);
}

}  // namespace twinfuse::native::lines::dense
