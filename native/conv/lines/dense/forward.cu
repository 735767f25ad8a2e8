// The filter is the left operand, and stays in registers. A line is two right operands, its even and its odd
// pixels, so four operands serve the filter's three columns. A lane brings 8 channels of a pair of pixels to
// the products, and gets 4 channels of 4 pixels.
#include "native/common/channel_sums.cuh"
#include "native/common/long_sums.cuh"
#include "native/conv/lines/before.cuh"
#include "native/conv/lines/dense/piece.cuh"

namespace twinfuse::native::lines::dense {
namespace {

constexpr int kStages = 5, kResultChannels = 4, kResultsInPack = kVector / kResultChannels;

// In a stage, a warp has its even pixels, the right halo, the left halo and its odd pixels.
constexpr int kRightHalo = kLinePixels / 2 * kSlabPacks, kLeftHalo = kRightHalo + kSlabPacks,
              kOdd = kLeftHalo + kSlabPacks, kWarpPacks = kHaloedPixels * kSlabPacks,
              kStagePacks = kWarps * kWarpPacks + kZeroPacks;
constexpr int kFilterRowPacks = kTaps * kSlabPacks;

struct Shared {
  uint4 stages[kStages][kStagePacks];
  uint4 filter[kGroup][kFilterRowPacks + 1];  // The padding spreads the rows over all banks.
  double2 totals[kResultChannels][gpu::kThreads];
};
static_assert(sizeof(Shared) <= gpu::kPortableSharedBytes);

// For each tap, half of a lane's results, and half of its channels of x.
using Filter = uint4[kTaps][2][2];

// A group of copies of its own.
__device__ __forceinline__ void copy_filter(const Work& work) {
  constexpr unsigned kAll = kGroup * kFilterRowPacks;
  const uint4* const from = work.launch.args.as<uint4>(Port::kW) + blockIdx.x * kAll;
#pragma unroll
  for (unsigned first = 0; first < kAll; first += gpu::kThreads) {
    const unsigned i = first + threadIdx.x;
    if (i < kAll)
      start_copy<Fetch::kAgain>(&shared_memory<Shared>().filter[i / kFilterRowPacks][i % kFilterRowPacks],
                                from + i);
  }
  commit_copies();
}

__device__ __forceinline__ void load_filter(Filter& filter) {
  const auto* const rows = shared_memory<Shared>().filter + threadIdx.x % 32 / 4 * kResultChannels;
#pragma unroll
  for (int i = 0; i < 2 * kTaps; ++i) {
    const int tap = i / 2, half = i % 2, pack = tap * kSlabPacks + threadIdx.x % 4;
    const uint4 upper = rows[2 * half][pack], lower = rows[2 * half + 1][pack];
    filter[tap][half][0] = {upper.x, lower.x, upper.y, lower.y};
    filter[tap][half][1] = {upper.z, lower.z, upper.w, lower.w};
  }
}

// The sums of a line's even or odd pixels, for the three lines of results that are under way.
template <class T>
class Window {
 public:
  __device__ __forceinline__ void move_down() {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[2][i / 4][i % 4] = sums_[1][i / 4][i % 4];
      sums_[1][i / 4][i % 4] = sums_[0][i / 4][i % 4];
      sums_[0][i / 4][i % 4] = 0;
    }
  }

  // With column `s` of the filter, and those of its rows that have a bit in `rows`.
  __device__ __forceinline__ void add(const Filter& filter, unsigned rows, int s, uint4 x) {
#pragma unroll
    for (int i = 0; i < 4 * kSize; ++i) {
      const int depth = i / (2 * kSize), r = kSize - 1 - i / 2 % kSize, half = i % 2;
      if ((rows >> r & 1) == 0) continue;
      multiply_add<T>(sums_[r][half], filter[r * kSize + s][half][depth],
                      depth == 0 ? uint2{x.x, x.y} : uint2{x.z, x.w});
    }
  }

  // Of the oldest line, in the first or second of this lane's pairs.
  __device__ __forceinline__ Pack<T, kResultChannels> result(int pair) const {
    return Pack<T, kResultChannels>::of([&](int c) { return sums_[2][c / 2][c % 2 * 2 + pair]; });
  }

 private:
  float sums_[kSize][2][4] = {};
};

// On a lane's two Packs, and on two channels of the halo.
template <class T, Before kBefore>
class Prologue {
  using Wide = Pack<float, kVector>;
  using Two = Pack<float, 2>;

 public:
  __device__ Prologue(const Work& work, unsigned line)
      : stage_(work.launch.op.prologue),
        halo_(line + kRightHalo + threadIdx.x % 32 / kPairs, threadIdx.x % kPairs) {
    const auto load = [&](Port port, Wide& own, Two& halo) {
      own = Wide::load(work.launch.args[port], blockIdx.x * kSlabPacks + threadIdx.x % kSlabPacks);
      halo = Two::load(work.launch.args[port], blockIdx.x * (kGroup / 2) + threadIdx.x % (kGroup / 2));
    };
    if (kBefore == Before::kNothing) return;
    load(Port::kScale, scale_, halo_scale_);
    load(Port::kBias, bias_, halo_bias_);
  }

  // Without `has_odd`, the odd pixel stays zero.
  __device__ __forceinline__ void apply(const Place& own, unsigned stage, bool has_odd, uint4& even,
                                        uint4& odd) const {
    __syncwarp();  // Other lanes copied the halo.
    auto* const halo = reinterpret_cast<unsigned*>(halo_.in(stage));
    const unsigned words[] = {even.x, even.y, even.z, even.w, odd.x, odd.y, odd.z, odd.w, *halo};
    float values[2 * kVector + 2];
#pragma unroll
    for (int i = 0; i < 2 * kVector + 2; ++i) {
      const float2 pair = widen<T>(words[i / 2]);
      const float x = i % 2 == 0 ? pair.x : pair.y;
      values[i] = i < 2 * kVector ? fmaf(x, scale_[i % kVector], bias_[i % kVector])
                                  : fmaf(x, halo_scale_[i % 2], halo_bias_[i % 2]);
    }
    unsigned pairs[kVector + 1];
    narrow_activated<T>(activation_of<kBefore>(stage_), values, pairs);
    *own.in(stage) = even = {pairs[0], pairs[1], pairs[2], pairs[3]};
    own.in(stage)[kOdd] = odd = has_odd ? uint4{pairs[4], pairs[5], pairs[6], pairs[7]} : uint4{};
    *halo = pairs[kVector];
  }

 private:
  const core::Prologue& stage_;
  Place halo_;
  Wide scale_, bias_;
  Two halo_scale_, halo_bias_;
};

// A thread's f64 sums, for which the filter leaves no registers.
class SharedTotals {
 public:
  __device__ SharedTotals() {
#pragma unroll
    for (int c = 0; c < kResultChannels; ++c) (*this)[c] = {};
  }
  __device__ double2& operator[](int c) const { return shared_memory<Shared>().totals[c][threadIdx.x]; }
};

template <class T>
using Statistics = LongSums<Pack<T, kResultChannels>, SharedTotals>;

template <class T>
__device__ __forceinline__ void store_part(const Work& work, const Statistics<T>& statistics) {
  double2 own[kResultChannels];
  statistics.total(own);
  double2* const warps = shared_memory<Shared>().totals[0];
  __syncwarp();  // A warp's sums go where its lanes' were.
  store_warp_sums<3>(own, warps + threadIdx.x / 4 * kResultChannels);
  __syncthreads();
  if (threadIdx.x >= kGroup) return;
  double2 total = warps[threadIdx.x];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) total += warps[warp * kGroup + threadIdx.x];
  static_cast<double2*>(work.launch.workspace)[(blockIdx.y * gridDim.x + blockIdx.x) * kGroup + threadIdx.x] =
      total;
}

// kRegular: there is one group, and the width is a multiple of kResultPixels. That saves a quarter of the
// instructions between the products, for which a prologue leaves no time.
template <class T, Before kBefore, bool kRegular>
__global__ void __launch_bounds__(gpu::kThreads) forward_kernel(const __grid_constant__ Work work) {
  using Result = Pack<T, kResultChannels>;
  const Layout& layout = work.layout;
  copy_filter(work);
  const Piece<1> piece(layout);
  const unsigned lane = threadIdx.x % 32, pair = lane / kSlabPacks, line = piece.team * kWarpPacks,
                 packs = kRegular ? kSlabPacks : layout.packs;
  const Prologue<T, kBefore> prologue(work, line);

  const Column source(layout, piece.strip, 2 * pair);
  Lines<1> sources(layout, piece.top, source.lines());
  const Place own(line + lane), halo(line + (pair == 0 ? kLeftHalo : kRightHalo) + lane % kSlabPacks);
  const bool has_odd = kRegular || source.has(1);
  const int to_halo = pinned(source.to_halo(2) * packs);
  const uint4* from =
      work.launch.args.as<uint4>(Port::kX) + (source.index(sources.first_row()) + lane % kSlabPacks);
  unsigned copied = 0;
  const auto copy = [&](unsigned stage) {
    const bool exists = sources.has(copied);
    start_copy<Fetch::kWholeLine>(own.in(stage), from, exists);
    start_copy<Fetch::kWholeLine>(own.in(stage) + kOdd, from + packs, exists && has_odd);
    if (to_halo != 0) start_copy(halo.in(stage), from + to_halo, exists);
    from += sources.advance(copied++);
  };
  Ring<kStages, Readers::kWarp, decltype(copy)> ring(kStagePacks * sizeof(uint4), copy);
  store_zeros<kStages, kStagePacks>();
  const Place left = place_or_zeros<kStagePacks>(line + kLeftHalo + lane, source.has(-1)),
              right = place_or_zeros<kStagePacks>(line + kSlabPacks + lane, source.has(2));

  const Column target(layout, piece.strip, lane % 4 * kResultPixels);
  Lines<0> targets(layout, piece.top, target.lines(), kLag);
  const int count = kRegular ? kResultPixels : pinned(min(target.remaining(), kResultPixels));
  // The first row may lie above the tensor.
  Result* to = work.launch.args.as<Result>(Port::kY) + lane / 4 +
               kResultsInPack * static_cast<int>(target.index(targets.first_row()));
  Statistics<T> statistics;

  await_copies<kStages - 1>();
  __syncthreads();
  Filter filter;
  load_filter(filter);
  Window<T> evens, odds;
  const auto begin = [&](unsigned first_step) {
    sources.begin(first_step);
    targets.begin(first_step);
    copied = kStages - 1;
    statistics.end_run();
    // Warps that wait for memory drift apart, and the last would finish alone.
    if (kBefore == Before::kNothing && first_step > 0) __syncthreads();
  };
  const auto take_step = [&](unsigned step, unsigned rows) {
    uint4 even, odd;
    const unsigned stage = ring.next([&](unsigned next) {
      even = *own.in(next);
      odd = own.in(next)[kOdd];
      if (kBefore != Before::kNothing && !sources.is_padding(step))
        prologue.apply(own, next, has_odd, even, odd);
    });
    const uint4 before = *left.in(stage), after = *right.in(stage);
    evens.move_down();
    odds.move_down();
    evens.add(filter, rows, 1, even);
    odds.add(filter, rows, 1, odd);
    evens.add(filter, rows, 2, odd);
    odds.add(filter, rows, 0, even);
    evens.add(filter, rows, 0, before);
    odds.add(filter, rows, 2, after);
    if (rows >> kLag != 0 && targets.has(step)) {
      const Result results[] = {evens.result(0), odds.result(0), evens.result(1), odds.result(1)};
#pragma unroll
      for (int i = 0; i < kResultPixels; ++i) {
        if (i < count) results[i].store(to + kResultsInPack * i * packs, 0);
      }
      statistics.add_to_run(results, count);
    }
    to += kResultsInPack * targets.advance(step);
  };
  constexpr unsigned kRunSteps = Statistics<T>::kRowsInRun / kResultPixels;
  const auto whole_step = [&](unsigned step) { take_step(step, 0b111); };
  if constexpr (kBefore == Before::kAnything) {
    walk<kRunSteps>(0, layout.lines + kLag, begin, whole_step);  // Its code is too long to repeat.
  } else {
    // In the first and last steps, some rows of the filter would serve lines of other pieces.
    static_assert(kLag == 2 && kFewestLines >= kLag);
    begin(0);
    take_step(0, 0b001);
    take_step(1, 0b011);
    walk<kRunSteps>(kLag, layout.lines, begin, whole_step);
    begin(layout.lines);
    take_step(0, 0b110);
    take_step(1, 0b100);
  }
  await_copies();
  if (work.launch.op.moments() != core::Moments::kNone) store_part(work, statistics);
}

template <class T>
auto kernel_for(const Layout& layout, const core::Prologue& prologue) {
  const bool regular = layout.groups == 1 && layout.width % kResultPixels == 0;
  return with_before(prologue, [&](auto before) {
    return regular ? forward_kernel<T, before, true> : forward_kernel<T, before, false>;
  });
}

}  // namespace

void launch_forward(const Layout& layout, const Launch& launch) {
  launch_dense(launch.op.dtype == DType::kF16 ? kernel_for<__half>(layout, launch.op.prologue)
                                              : kernel_for<__nv_bfloat16>(layout, launch.op.prologue),
               sizeof(Shared), layout, launch);
}

}  // namespace twinfuse::native::lines::dense
