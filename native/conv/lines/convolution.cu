// Forward convolutions and data gradients. The filter stays in registers. Each line of the source adds to the
// three lines of results around it, or to two with a stride, and completes the oldest.
#include "native/conv/lines/epilogues.cuh"
#include "native/conv/lines/filter.cuh"

namespace twinfuse::native::lines {
namespace {

// A lone strip has no columns beside it to copy, so it takes one more line to keep memory busy.
using LoneStages = Stages<1, 6>;

struct Line {
  float sums[kSlabBundles][2][4];
};

// For one plane of the target. The lines are in the order of the window's rows.
template <class T, class Taps>
__device__ __forceinline__ void multiply(const Windows<Taps>& source, unsigned stage,
                                         const Filter<Taps>& filter, int plane, Line (&lines)[kSize]) {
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
                        filter[meeting][target][half][r * kSize + s]);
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
                                        const Filter<Taps>& filter, int plane, Line (&lines)[kSize],
                                        Pack<T, kVector> (&results)[2]) {
  lines[2] = lines[1];
  lines[1] = lines[0];
  lines[0] = {};
  multiply<T>(source, stage, filter, plane, lines);
#pragma unroll
  for (int i = 0; i < 2; ++i) results[i] = gather<T, Taps>(lines[2], i);
}

template <class T, class Taps, class Epilogue, Before kBefore, class Own>
__global__ void __launch_bounds__(gpu::kThreads) convolution_kernel(const __grid_constant__ Work work) {
  constexpr bool kBackward = Taps::kBackward;
  // Warps that wait for memory drift apart, and then touch the cache lines that they share at different
  // times.
  constexpr bool kWaitsForMemory = kBefore != Before::kAnything && Taps::kMeetings == 1;
  constexpr bool kIsLone = std::is_same_v<Own, LoneStages>;
  constexpr unsigned kStepsTogether = kBackward || (kBefore == Before::kRelu && !kIsLone) ? 8 : 4;
  const Layout& layout = work.layout;
  // Without a prologue, a lone strip's warps are faster if they never meet.
  constexpr bool kMayDrift = Taps::kIsPlainForward && kBefore == Before::kNothing;
  const unsigned meeting = kMayDrift && layout.strips.value() == 1 ? kStepsTogether : kStepsTogether - 1;
  const core::Args& args = work.launch.args;
  Filter<Taps> filter;
  FilterLoader<Taps, Own> loader(work, filter);
  Prologue<T, Taps::kSourceStride, kBefore> prologue(work);
  loader.start();
  const Place own = own_place();
  Strip<1> sources(layout);
  Strip<0> targets(layout, kLag);
  Cursor<Taps::kSourceStride> source(layout, sources, args[kBackward ? Port::kDy : Port::kX]);
  Cursor<Taps::kTargetStride> other(layout, targets, Epilogue::other(work)),
      target(layout, targets, args[kBackward ? Port::kDx : Port::kY]);
  unsigned copied = 0;
  auto ring = Own::ring([&](unsigned stage) {
    source.copy(sources.at(copied), own.in(stage));
    if constexpr (Epilogue::kHasOther) other.copy(targets.at(copied), own.in(stage) + kToOther<Taps>);
    ++copied;
  });
  Epilogue epilogue(work);
  const Windows<Taps> windows;
  loader.finish(ring.spare());
  Line planes[Taps::kTargetPlanes][kSize] = {};
  const auto begin = [&](unsigned first_step) {
    sources.begin(first_step);
    targets.begin(first_step);
    copied = Own::kCount - 1;
    epilogue.end_run();
  };
  walk<kRunSteps>(0, layout.warp_lines + kLag, begin, [&](unsigned step) {
    if (kWaitsForMemory && step % kStepsTogether == meeting) __syncthreads();
    const unsigned stage = ring.next();
    prologue.apply(own.in(stage), sources.at(step));
    const Presence presence = targets.at(step);
    // The planes share one copy of a long epilogue.
#pragma unroll Epilogue::kShort ? Taps::kTargetPlanes : 1
    for (int plane = 0; plane < Taps::kTargetPlanes; ++plane) {
      Pack<T, kVector> results[2];
      // Registers need a constant index.
#pragma unroll
      for (int each = 0; each < Taps::kTargetPlanes; ++each) {
        if (each == plane) advance(windows, stage, filter, each, planes[each], results);
      }
      epilogue.finish(presence.pixels, own.in(stage) + kToOther<Taps> + plane * kToNextPlane, results);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (presence.pixels[i]) results[i].store(target.at(plane, i), 0);
      }
    }
    target.advance(presence);
  });
  await_copies();
  epilogue.end();
}

template <class T, class Taps, class Epilogue, Before kBefore = Before::kNothing>
void start_one(const Layout& layout, const Launch& launch) {
  constexpr int kPlanes = Taps::kSourcePlanes + (Epilogue::kHasOther ? Taps::kTargetPlanes : 0);
  const auto start = [&]<class Own>(Own) {
    constexpr int kFilterBytes = Taps::kIsPlainForward ? kSharedFilterBytes : 0;
    static_assert(Own::kAllBytes + kFilterBytes <= gpu::kPortableSharedBytes);
    launch_lines(convolution_kernel<T, Taps, Epilogue, kBefore, Own>,
                 Own::kAllBytes + (layout.shares_filter ? kFilterBytes : 0), layout, launch);
  };
  if constexpr (kPlanes == 1 && kBefore == Before::kRelu && !Taps::kFolded) {
    if (layout.strips.value() == 1) return start(LoneStages{});
  }
  start(Stages<kPlanes>{});
}

template <class T, class Taps>
auto starter_for(const core::Op& op) {
  if constexpr (Taps::kBackward) {
    if (!op.epilogue.bn_sums && !op.epilogue.accumulate) return &start_one<T, Taps, NoEpilogue<T>>;
    return only_gates(op) ? start_one<T, Taps, GradientEpilogue<T, true>>
                          : start_one<T, Taps, GradientEpilogue<T, false>>;
  } else {
    return with_before(op.prologue,
                       [](auto before) { return &start_one<T, Taps, StatisticsEpilogue<T>, before>; });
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
