// Forward convolutions and data gradients. The filter stays in registers. Each line of the source adds to the
// three lines of results around it, or to two with a stride, and completes the oldest.
#include "native/conv/lines/epilogues.cuh"

namespace twinfuse::native::lines {
namespace {

// For each bundle and half of its channels.
using Filter = uint2[kSlabBundles][2][kTaps];
struct Line {
  float sums[kSlabBundles][2][4];
};

// The slab's channel in a column of the products. A thread gets one half of a Pack in each bundle. Where the
// bundles meet, the order is free, and it gets a whole one.
template <class Taps>
__device__ unsigned target_channel(int bundle, int half, unsigned column) {
  const unsigned pair = half * 2 + column % 2;
  if (Taps::kMeetings > 1) return column / 2 * kVector + bundle * 4 + pair;
  return (Taps::kFolded ? 0 : bundle * kBundle) + column / 2 % 2 * kVector + column / 4 * 4 + pair;
}

// A thread loads pairs of x's channels, which are neighbours in memory, unless a group has only one.
template <class Taps, class Word>
__device__ __forceinline__ void load_filter(const Work& work, int meeting, Filter& filter) {
  const Share share(work.layout);
  constexpr bool kBackward = Taps::kBackward, kSingle = sizeof(Word) == 2;
  const Word* const weights = work.launch.args.as<Word>(Port::kW);
  const unsigned lane = threadIdx.x % 32, pitch = kSingle ? 1 : work.layout.group.value() / 2;
#pragma unroll
  for (int i = 0; i < 4 * kSlabBundles; ++i) {
    const unsigned first = Taps::kFolded ? 0 : share.first_channel(i / 4),
                   column = kBackward ? lane % 4 * 2 : lane / 4,
                   target = (Taps::kFolded ? 0 : share.first_channel(0)) +
                            target_channel<Taps>(i / 4, i / 2 % 2, column),
                   source = (first ^ meeting * kBundle) + i % 2 * 8 + (kBackward ? lane / 4 : lane % 4 * 2),
                   k = kBackward ? source : target, second = kSingle ? k % 2 : 0;
    const int place = filter_index(work, (kBackward ? target : source) + second, k);
    // Selecting takes fewer instructions than skipping a load.
    const Word* const from = weights + max(place, 0) / (kSingle ? 1U : 2U);
    const unsigned factor = pinned(place < 0 ? 0 : 1U << 16 * second);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      uint2& words = filter[i / 4][i / 2 % 2][kBackward ? kTaps - 1 - tap : tap];
      (i % 2 == 0 ? words.x : words.y) = __ldg(from + tap * pitch) * factor;
    }
  }
}

template <class Taps>
__device__ __forceinline__ void load_filter(const Work& work, int meeting, Filter& filter) {
  if (Taps::kMeetings == 1 && work.layout.group.value() == 1) {
    load_filter<Taps, std::uint16_t>(work, meeting, filter);
  } else {
    load_filter<Taps, unsigned>(work, meeting, filter);
  }
  if constexpr (Taps::kBackward) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabBundles * kTaps; ++i) {
      uint2& words = filter[i / kTaps / 2][i / kTaps % 2][i % kTaps];
      words = {transposed(words.x), transposed(words.y)};
    }
  }
}

// For one plane of the target. The lines are in the order of the window's rows.
template <class T, class Taps>
__device__ __forceinline__ void multiply(const Windows<Taps>& source, unsigned stage,
                                         const Filter (&filters)[Taps::kMeetings], int plane,
                                         Line (&lines)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize * kSlabBundles * Taps::kSourceStride; ++i) {
    const int phase = i / (kSize * kSlabBundles), s = i / kSlabBundles % kSize, bundle = i % kSlabBundles;
    if (Taps::across(s, bundle).target_phase != plane % Taps::kTargetStride) continue;
    const uint4 pixels = load_four(source.at(s, bundle, phase, stage));
#pragma unroll
    for (int r = kSize - 1; r >= 0; --r) {
      const Reach down = Taps::down(r);
      if (down.source_phase != phase || down.target_phase != plane / Taps::kTargetStride) continue;
#pragma unroll
      for (int j = 0; j < 2 * Taps::kMeetings; ++j) {
        const int meeting = j / 2, target = bundle ^ meeting, half = j % 2;
        multiply_add<T>(lines[down.shift].sums[target][half], pixels,
                        filters[meeting][target][half][r * kSize + s]);
      }
    }
  }
}

// This thread's Pack of its first or second pixel. If it has halves of two, it swaps with the thread two
// lanes away.
template <class T, class Taps>
__device__ __forceinline__ Pack<T, kVector> gather(const Line& line, int pixel) {
  Pack<T, kVector> pack;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](int bundle) {
      return narrow<T>(line.sums[bundle][half][2 * pixel], line.sums[bundle][half][2 * pixel + 1]);
    };
    unsigned low = pair(0), high = pair(1);
    if constexpr (Taps::kMeetings == 1) {
      const bool upper = (threadIdx.x & 2) != 0;
      const unsigned theirs = __shfl_xor_sync(~0U, upper ? low : high, 2);
      low = upper ? theirs : low;
      high = upper ? high : theirs;
    }
    pack.values[half] = low;
    pack.values[2 + half] = high;
  }
  return pack;
}

// Takes one plane of the target a line further. `results` are from the line that is then complete.
template <class T, class Taps>
__device__ __forceinline__ void advance(const Windows<Taps>& source, unsigned stage,
                                        const Filter (&filters)[Taps::kMeetings], int plane,
                                        Line (&lines)[kSize], Pack<T, kVector> (&results)[2]) {
  lines[2] = lines[1];
  lines[1] = lines[0];
  lines[0] = {};
  multiply<T>(source, stage, filters, plane, lines);
#pragma unroll
  for (int i = 0; i < 2; ++i) results[i] = gather<T, Taps>(lines[2], i);
}

template <class Taps, class Epilogue>
using OwnStages = Stages<Taps::kSourcePlanes + (Epilogue::kHasOther ? Taps::kTargetPlanes : 0)>;

template <class T, class Taps, class Epilogue, Before kBefore>
__global__ void __launch_bounds__(gpu::kThreads) convolution_kernel(const __grid_constant__ Work work) {
  constexpr bool kBackward = Taps::kBackward;
  constexpr unsigned kLag = kSize - 1;  // The steps before the first result is complete.
  // Warps that wait for memory drift apart, and then touch the cache lines that they share at different
  // times.
  constexpr bool kWaitsForMemory = kBefore == Before::kNothing && Taps::kMeetings == 1;
  constexpr unsigned kStepsTogether = kBackward ? 8 : 4;
  const core::Args& args = work.launch.args;
  const Place own = own_place();
  Epilogue epilogue(work);
  Cursor<1, Taps::kSourceStride> source(work);
  Cursor<0, Taps::kTargetStride> other(work, kLag), target(work, kLag);
  unsigned copied = 0;
  auto ring = OwnStages<Taps, Epilogue>::ring([&](unsigned stage) {
    source.next(copied).copy(args[kBackward ? Port::kDy : Port::kX], own.in(stage));
    if constexpr (Epilogue::kHasOther)
      other.next(copied).copy(epilogue.other(), own.in(stage) + kToOther<Taps>);
    ++copied;
  });
  Prologue<T, Taps::kSourceStride, kBefore> prologue(work);
  const Windows<Taps> windows;
  Filter filters[Taps::kMeetings];
#pragma unroll
  for (int i = 0; i < Taps::kMeetings; ++i) load_filter<Taps>(work, i, filters[i]);
  Line planes[Taps::kTargetPlanes][kSize] = {};
#pragma unroll 1
  for (unsigned step = 0; step < work.layout.steps(); ++step) {
    if (kWaitsForMemory && step % kStepsTogether == kStepsTogether - 1) __syncthreads();
    const unsigned stage = ring.next([&](unsigned next) { prologue.apply(own.in(next), step); });
    const auto packs = target.next(step);
    // The planes share one copy of a long epilogue.
#pragma unroll Epilogue::kShort ? Taps::kTargetPlanes : 1
    for (int plane = 0; plane < Taps::kTargetPlanes; ++plane) {
      Pack<T, kVector> results[2];
      // Registers need a constant index.
#pragma unroll
      for (int each = 0; each < Taps::kTargetPlanes; ++each) {
        if (each == plane) advance(windows, stage, filters, each, planes[each], results);
      }
      epilogue.finish(packs.exist, own.in(stage) + kToOther<Taps> + plane * kToNextPlane, results);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (packs.exist[i]) results[i].store(args[kBackward ? Port::kDx : Port::kY], packs.at(plane, i));
      }
    }
  }
  await_copies();
  epilogue.end();
}

template <class T, class Taps, class Epilogue, Before kBefore = Before::kNothing>
void start_one(const Layout& layout, const Launch& launch) {
  launch_lines(convolution_kernel<T, Taps, Epilogue, kBefore>,
               OwnStages<Taps, Epilogue>::kAllBytes + (kHasSharedTotals<Taps> ? SharedTotals::kBytes : 0),
               layout, launch);
}

template <class T, class Taps>
auto starter_for(const core::Op& op) {
  if constexpr (Taps::kBackward) {
    if (!op.epilogue.bn_sums && !op.epilogue.accumulate) return &start_one<T, Taps, NoEpilogue<T>>;
    return only_gates(op) ? start_one<T, Taps, GradientEpilogue<T, true>>
                          : start_one<T, Taps, GradientEpilogue<T, false>>;
  } else {
    using Epilogue = StatisticsEpilogue<T, Taps>;
    if (!op.prologue.affine) return &start_one<T, Taps, Epilogue>;
    return op.prologue.activation.function == Activation::kRelu
               ? start_one<T, Taps, Epilogue, Before::kRelu>
               : start_one<T, Taps, Epilogue, Before::kAnything>;
  }
}

}  // namespace

void launch_convolution(const Layout& layout, const Launch& launch) {
  const core::Op& op = launch.op;
  const auto start = [&]<class Taps>(Taps) {
    const auto own =
        op.dtype == DType::kF16 ? starter_for<__half, Taps>(op) : starter_for<__nv_bfloat16, Taps>(op);
    own(layout, launch);
  };
  if (op.kind == core::OpKind::kDataGrad) return with_taps<true>(layout.form, start);
  with_taps<false>(layout.form, start);
}

}  // namespace twinfuse::native::lines
