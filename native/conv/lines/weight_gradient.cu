// A warp holds its slab's gradient in registers, and the lines of dy that a line of x meets. blockIdx.z is
// the meeting.
#include "native/conv/lines/strip.cuh"

namespace twinfuse::native::lines {
namespace {

// For each tap, bundle and half of x's channels. The rows are dy's channels.
using Gradient = float[kTaps][kSlabBundles][2][4];
using Line = uint4[kSlabBundles];

// dy's lines are in the order of the window's rows.
template <class T, class Taps>
__device__ __forceinline__ void multiply(const Windows<Taps>& x, unsigned stage, const Line (&dy)[kSize],
                                         Gradient& gradient) {
#pragma unroll
  for (int i = 0; i < kSize * kSlabBundles * Taps::kSourceStride; ++i) {
    const int phase = i / (kSize * kSlabBundles), s = i / kSlabBundles % kSize, bundle = i % kSlabBundles;
    const uint4 pixels = load_four_transposed(x.at(s, bundle, phase, stage));
#pragma unroll
    for (int r = 0; r < kSize; ++r) {
      const Reach down = Taps::down(r);
      if (down.source_phase != phase) continue;
      multiply_add<T>(gradient[r * kSize + s][bundle][0], dy[down.shift][bundle], {pixels.x, pixels.y});
      multiply_add<T>(gradient[r * kSize + s][bundle][1], dy[down.shift][bundle], {pixels.z, pixels.w});
    }
  }
}

// Adds up the block's warps that have the same slab, a row of the filter at a time. Products of channels from
// different groups are dropped.
template <class Stages>
__device__ __forceinline__ void store_part(const Work& work, const Gradient& gradient) {
  constexpr int kQuads = kSlabBundles * 2;  // Of a thread, for each tap.
  using Shared = Quad[kSize][kQuads][kWarps][32];
  static_assert(sizeof(Shared) <= Stages::kAllBytes);
  Shared& shared = shared_memory<Shared>();
  const Layout& layout = work.layout;
  const Share share(layout);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = layout.group.value(),
            apart = kWarps / layout.block_pieces;
  const std::size_t part = share.piece / layout.block_pieces;
  float* const to =
      static_cast<float*>(work.launch.workspace) + part * layout.packs * kVector * kTaps * group;
#pragma unroll
  for (int r = 0; r < kSize; ++r) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize * kQuads; ++i)
      Quad::of(gradient[r * kSize + i / kQuads][i / 2 % 2][i % 2])
          .store(shared[i / kQuads][i % kQuads][warp], lane);
    __syncthreads();
#pragma unroll 1
    for (int i = warp / apart; i < kQuads && part < layout.parts(); i += layout.block_pieces) {
      Quad totals[kSize] = {};
#pragma unroll 2
      for (int each = warp % apart; each < kWarps; each += apart) {
#pragma unroll
        for (int s = 0; s < kSize; ++s) totals[s] += Quad::load(shared[s][i][each], lane);
      }
      const unsigned first = share.first_channel(i / 2);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        // With groups of one, only the diagonal is kept: the second of a pair of x's channels if lane / 4 is
        // odd.
        const unsigned second = group == 1 ? lane / 4 % 2 : 0;
        const int place = filter_index(work, first + i % 2 * 8 + lane % 4 * 2 + second,
                                       (first ^ blockIdx.z * kBundle) + 4 * j + lane / 4);
        if (place < 0) continue;
#pragma unroll
        for (int s = 0; s < kSize; ++s) {
          float* const own = to + place + (r * kSize + s) * group;
          if (group == 1) {
            *own = second ? totals[s][j + 1] : totals[s][j];
          } else {
            *reinterpret_cast<float2*>(own) = {totals[s][j], totals[s][j + 1]};
          }
        }
      }
    }
  }
}

template <class T, class Taps, Before kBefore>
__global__ void __launch_bounds__(gpu::kThreads) weight_gradient_kernel(const __grid_constant__ Work work) {
  using Own = Stages<Taps::kSourcePlanes + 1>;
  const Place own = own_place();
  Cursor<1, Taps::kSourceStride> source(work);
  Cursor<0, 1> other(work);
  unsigned copied = 0;
  auto ring = Own::ring([&](unsigned stage) {
    source.next(copied).copy(work.launch.args[Port::kX], own.in(stage));
    other.next(copied++).copy(work.launch.args[Port::kDy], own.in(stage) + kToOther<Taps>);
  });
  Prologue<T, Taps::kSourceStride, kBefore> prologue(work);
  const Windows<Taps> windows;
  const Place gradients(line_start() + kToOther<Taps> + in_halves<kSlabPacks>(2 * blockIdx.z));
  Gradient gradient = {};
  Line dy[kSize] = {};
#pragma unroll 1
  for (unsigned step = 0; step < work.layout.steps(); ++step) {
    const unsigned stage = ring.next([&](unsigned next) { prologue.apply(own.in(next), step); });
#pragma unroll
    for (int bundle = 0; bundle < kSlabBundles; ++bundle) {
      dy[2][bundle] = dy[1][bundle];
      dy[1][bundle] = dy[0][bundle];
      dy[0][bundle] = load_four_transposed(gradients.beside(2 * bundle).in(stage));
    }
    multiply<T>(windows, stage, dy, gradient);
  }
  await_copies();
  store_part<Own>(work, gradient);
}

template <class T, class Taps>
auto kernel_for(const core::Prologue& prologue) {
  return prologue.affine && prologue.activation.function == Activation::kRelu
             ? weight_gradient_kernel<T, Taps, Before::kRelu>
             : weight_gradient_kernel<T, Taps, Before::kAnything>;
}

}  // namespace

void launch_weight_gradient(const Layout& layout, const Launch& launch) {
  with_taps<false>(layout.form, [&]<class Given>(Given) {
    using Taps = std::conditional_t<Given::kMeetings == 1, Given, lines::Taps<Form::kPlain, false>>;
    launch_lines(launch.op.dtype == DType::kF16 ? kernel_for<__half, Taps>(launch.op.prologue)
                                                : kernel_for<__nv_bfloat16, Taps>(launch.op.prologue),
                 Stages<Taps::kSourcePlanes + 1>::kAllBytes, layout, launch, Given::kMeetings);
  });
}

}  // namespace twinfuse::native::lines
