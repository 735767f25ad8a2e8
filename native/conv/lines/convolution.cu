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

// The columns are in the order that leaves a thread one half of a Pack in each bundle.
template <class Taps>
__device__ __forceinline__ void load_filter(const Work& work, Filter& filter) {
  const Share share(work.layout);
  constexpr bool kBackward = Taps::kBackward;
  const auto* const weights = work.launch.args.as<std::uint16_t>(Port::kW);
  const int lane = threadIdx.x % 32, holder = lane / 8, group = work.layout.group.value();
#pragma unroll
  for (int i = 0; i < 2 * kSlabBundles; ++i) {
    const unsigned first = Taps::kFolded ? 0 : share.first_channel(i / 2),
                   target = first + holder % 2 * 8 + holder / 2 * 4 + i % 2 * 2 + lane / 4 % 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const unsigned source = first + lane % 4 * 2 + j / 2 * 8 + j % 2;
      const int place = filter_index(work, kBackward ? target : source, kBackward ? source : target);
      const std::uint16_t* weight = weights + place + (kBackward ? (kTaps - 1) * group : 0);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap, weight += kBackward ? -group : group) {
        uint2& words = filter[i / 2][i % 2][tap];
        (j < 2 ? words.x : words.y) |= (place < 0 ? 0U : __ldg(weight)) << j % 2 * 16;
      }
    }
  }
}

// For one plane of the target. The lines are in the order of the window's rows.
template <class T, class Taps>
__device__ __forceinline__ void multiply(const Windows<Taps>& source, unsigned stage, const Filter& filter,
                                         int plane, Line (&lines)[kSize]) {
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
      for (int half = 0; half < 2; ++half)
        multiply_add<T>(lines[down.shift].sums[bundle][half], pixels, filter[bundle][half][r * kSize + s]);
    }
  }
}

// This thread's Pack of its first or second pixel. It swaps halves with the thread two lanes away.
template <class T>
__device__ __forceinline__ Pack<T, kVector> gather(const Line& line, int pixel) {
  const bool upper = (threadIdx.x & 2) != 0;
  Pack<T, kVector> pack;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](int bundle) {
      return narrow<T>(line.sums[bundle][half][2 * pixel], line.sums[bundle][half][2 * pixel + 1]);
    };
    const unsigned low = pair(0), high = pair(1), theirs = __shfl_xor_sync(~0U, upper ? low : high, 2);
    pack.values[half] = upper ? theirs : low;
    pack.values[2 + half] = upper ? high : theirs;
  }
  return pack;
}

// Takes one plane of the target a line further. `results` are from the line that is then complete.
template <class T, class Taps>
__device__ __forceinline__ void advance(const Windows<Taps>& source, unsigned stage, const Filter& filter,
                                        int plane, Line (&lines)[kSize], Pack<T, kVector> (&results)[2]) {
  lines[2] = lines[1];
  lines[1] = lines[0];
  lines[0] = {};
  multiply<T>(source, stage, filter, plane, lines);
#pragma unroll
  for (int i = 0; i < 2; ++i) results[i] = gather<T>(lines[2], i);
}

template <class Taps>
constexpr int kPlanes = Taps::kSourcePlanes + (Taps::kBackward ? Taps::kTargetPlanes : 0);

template <class T, class Taps, class Epilogue>
__global__ void __launch_bounds__(gpu::kThreads) convolution_kernel(const __grid_constant__ Work work) {
  constexpr bool kBackward = Taps::kBackward;
  constexpr unsigned kLag = kSize - 1;  // The steps before the first result is complete.
  const core::Args& args = work.launch.args;
  const Place own = own_place();
  Epilogue epilogue(work);
  Cursor<1, Taps::kSourceStride> source(work);
  Cursor<0, Taps::kTargetStride> other(work, kLag), target(work, kLag);
  unsigned copied = 0;
  auto ring = Stages<kPlanes<Taps>>::ring([&](unsigned stage) {
    source.next(copied).copy(args[kBackward ? Port::kDy : Port::kX], own.in(stage));
    if (epilogue.has_other()) other.next(copied).copy(epilogue.other(), own.in(stage) + kToOther<Taps>);
    ++copied;
  });
  Prologue<T, Taps::kSourceStride> prologue(work);
  const Windows<Taps> windows;
  Filter filter = {};
  load_filter<Taps>(work, filter);
  Line planes[Taps::kTargetPlanes][kSize] = {};
#pragma unroll 1
  for (unsigned step = 0; step < work.layout.steps(); ++step) {
    const unsigned stage = ring.next([&](unsigned next) {
      if constexpr (!kBackward) prologue.apply(own.in(next), step);
    });
    const auto packs = target.next(step);
    // The planes share one copy of a long epilogue.
#pragma unroll Epilogue::kShort ? Taps::kTargetPlanes : 1
    for (int plane = 0; plane < Taps::kTargetPlanes; ++plane) {
      Pack<T, kVector> results[2];
      // Registers need a constant index.
#pragma unroll
      for (int each = 0; each < Taps::kTargetPlanes; ++each) {
        if (each == plane) advance(windows, stage, filter, each, planes[each], results);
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

template <class T, class Taps>
auto kernel_for(const core::Op& op) {
  if constexpr (Taps::kBackward) {
    return only_gates(op) ? convolution_kernel<T, Taps, GradientEpilogue<T, true>>
                          : convolution_kernel<T, Taps, GradientEpilogue<T, false>>;
  } else {
    return &convolution_kernel<T, Taps, StatisticsEpilogue<T>>;
  }
}

}  // namespace

void launch_convolution(const Layout& layout, const Launch& launch) {
  const core::Op& op = launch.op;
  const auto start = [&]<class Taps>(Taps) {
    launch_lines<kPlanes<Taps>>(
        op.dtype == DType::kF16 ? kernel_for<__half, Taps>(op) : kernel_for<__nv_bfloat16, Taps>(op), layout,
        launch);
  };
  if (op.kind == core::OpKind::kDataGrad) return with_taps<true>(layout.form, start);
  with_taps<false>(layout.form, start);
}

}  // namespace twinfuse::native::lines
