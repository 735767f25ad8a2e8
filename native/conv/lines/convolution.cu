// Forward convolutions and data gradients. The filter stays in registers. Each line of the source adds to the
// three lines of results around it, or to two with a stride, and completes the oldest.
#include "native/common/channel_sums.cuh"
#include "native/common/pivoted_sums.cuh"
#include "native/conv/lines/strip.cuh"

namespace twinfuse::native::lines {
namespace {

// For each bundle and half of its channels.
using Filter = uint2[kSlabBundles][2][kTaps];
struct Line {
  float sums[kSlabBundles][2][4];
};

// The columns are in the order that leaves a thread one half of a Pack in each bundle.
__device__ __forceinline__ void load_filter(const Work& work, Filter& filter) {
  const Share share(work.layout);
  const bool backward = work.launch.op.kind == core::OpKind::kDataGrad;
  const auto* const weights = work.launch.args.as<std::uint16_t>(Port::kW);
  const int lane = threadIdx.x % 32, holder = lane / 8, group = work.layout.group.value();
#pragma unroll
  for (int i = 0; i < 2 * kSlabBundles; ++i) {
    const unsigned first = work.layout.form == Form::kFolded ? 0 : share.first_channel(i / 2),
                   target = first + holder % 2 * 8 + holder / 2 * 4 + i % 2 * 2 + lane / 4 % 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const unsigned source = first + lane % 4 * 2 + j / 2 * 8 + j % 2;
      const int place = filter_index(work, backward ? target : source, backward ? source : target);
      const std::uint16_t* weight = weights + place + (backward ? (kTaps - 1) * group : 0);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap, weight += backward ? -group : group) {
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

template <class Sums>
__device__ __forceinline__ void store_sums(const Work& work, const Sums (&sums)[kVector]) {
  const Layout& layout = work.layout;
  const Share share(layout);
  const bool exists = share.piece < layout.pieces && share.pack() < layout.packs;
  store_warp_sums(sums, exists ? static_cast<double2*>(work.launch.workspace) +
                                     (share.piece * layout.packs + share.pack()) * kVector
                               : nullptr);
}

// Each epilogue's finish() changes a thread's two results before they are stored. `other` has its Packs of
// the tensor that other() names.
template <class T>
class Forward {
  using P = Pack<T, kVector>;

 public:
  __device__ explicit Forward(const Work& work) : work_(work) {}
  __device__ const void* other() const { return nullptr; }

  __device__ __forceinline__ void finish(const bool (&exist)[2], const uint4* /*other*/, P (&results)[2]) {
    if (work_.launch.op.epilogue.moments != core::Moments::kNone)
      statistics_.add(results, exist[0] + exist[1]);
  }

  __device__ __forceinline__ void end() {
    if (work_.launch.op.epilogue.moments != core::Moments::kNone) store_sums(work_, statistics_.totals());
  }

 private:
  const Work& work_;
  LongSums<P> statistics_;
};

template <class T>
class Backward {
  using P = Pack<T, kVector>;

 public:
  __device__ explicit Backward(const Work& work)
      : work_(work), mean_(constants(work, Port::kMean)), beta_(constants(work, Port::kBeta)) {
    const auto gamma = constants(work, Port::kGamma), invstd = constants(work, Port::kInvStd);
    scale_ = Pack<float, kVector>::of([&](int c) { return gamma[c] * invstd[c]; });
  }

  __device__ const void* other() const {
    const Launch& launch = work_.launch;
    if (launch.op.epilogue.bn_sums) return launch.args[Port::kX];
    return launch.op.epilogue.accumulate ? launch.args[Port::kDx] : nullptr;
  }

  __device__ __forceinline__ void finish(const bool (&exist)[2], const uint4* other, P (&results)[2]) {
    if (this->other() == nullptr) return;
    const P others[] = {P::load(other, 0), P::load(other, kHalfLine)};
    if (work_.launch.op.epilogue.accumulate) {
#pragma unroll
      for (int i = 0; i < 2; ++i) results[i] = P::of([&](int c) { return results[i][c] + others[i][c]; });
      return;
    }
    float centred[2 * kVector], u[2 * kVector], gradients[2 * kVector];
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) {
      const int c = i % kVector;
      centred[i] = others[i / kVector][c] - mean_[c];
      u[i] = fmaf(centred[i], scale_[c], beta_[c]);
      gradients[i] = results[i / kVector][c];
    }
    chain_all(work_.launch.op.activation().with(core::Gate::kRecompute), u, 0, gradients);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      results[i] = exist[i] ? P::of([&](int c) { return gradients[i * kVector + c]; }) : P{};
#pragma unroll
      for (int c = 0; c < kVector; ++c)
        sums_[c] = {sums_[c].x + results[i][c], fmaf(results[i][c], centred[i * kVector + c], sums_[c].y)};
    }
  }

  __device__ __forceinline__ void end() const {
    if (work_.launch.op.epilogue.bn_sums) store_sums(work_, sums_);
  }

 private:
  const Work& work_;
  Pack<float, kVector> mean_, beta_, scale_;
  float2 sums_[kVector] = {};
};

template <class Taps, bool kBackward>
constexpr int kPlanes = Taps::kSourcePlanes + (kBackward ? Taps::kTargetPlanes : 0);

template <class T, class Taps, bool kBackward>
__global__ void __launch_bounds__(gpu::kThreads) convolution_kernel(const __grid_constant__ Work work) {
  constexpr unsigned kLag = kSize - 1;  // The steps before the first result is complete.
  constexpr int kToOther = Taps::kSourcePlanes * kToNextPlane;
  const core::Args& args = work.launch.args;
  const Place own = own_place();
  std::conditional_t<kBackward, Backward<T>, Forward<T>> epilogue(work);
  Cursor<1, Taps::kSourceStride> source(work);
  Cursor<0, Taps::kTargetStride> other(work, kLag), target(work, kLag);
  unsigned copied = 0;
  auto ring = Stages<kPlanes<Taps, kBackward>>::ring([&](unsigned stage) {
    source.next(copied).copy(args[kBackward ? Port::kDy : Port::kX], own.in(stage));
    if (epilogue.other() != nullptr) other.next(copied).copy(epilogue.other(), own.in(stage) + kToOther);
    ++copied;
  });
  Prologue<T, Taps::kSourceStride> prologue(work);
  const Windows<Taps> windows;
  Filter filter = {};
  load_filter(work, filter);
  Line planes[Taps::kTargetPlanes][kSize] = {};
#pragma unroll 1
  for (unsigned step = 0; step < work.layout.steps(); ++step) {
    const unsigned stage = ring.next([&](unsigned next) {
      if constexpr (!kBackward) prologue.apply(own.in(next), step);
    });
    const auto packs = target.next(step);
#pragma unroll 1
    for (int plane = 0; plane < Taps::kTargetPlanes; ++plane) {
      Pack<T, kVector> results[2];
      // The planes share one copy of the epilogue, which is long. Registers need a constant index.
#pragma unroll
      for (int each = 0; each < Taps::kTargetPlanes; ++each) {
        if (each == plane) advance(windows, stage, filter, each, planes[each], results);
      }
      epilogue.finish(packs.exist, own.in(stage) + kToOther + plane * kToNextPlane, results);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (packs.exist[i]) results[i].store(args[kBackward ? Port::kDx : Port::kY], packs.at(plane, i));
      }
    }
  }
  await_copies();
  epilogue.end();
}

template <bool kBackward>
void launch_in(const Layout& layout, const Launch& launch) {
  with_taps<kBackward>(layout.form, [&]<class Taps>(Taps) {
    launch_lines<kPlanes<Taps, kBackward>>(launch.op.dtype == DType::kF16
                                               ? convolution_kernel<__half, Taps, kBackward>
                                               : convolution_kernel<__nv_bfloat16, Taps, kBackward>,
                                           layout, launch);
  });
}

}  // namespace

void launch_convolution(const Layout& layout, const Launch& launch) {
  if (launch.op.kind == core::OpKind::kDataGrad) return launch_in<true>(layout, launch);
  launch_in<false>(layout, launch);
}

}  // namespace twinfuse::native::lines
