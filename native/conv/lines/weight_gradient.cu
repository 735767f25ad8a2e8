// A warp holds its slab's gradient in registers, and the lines of dy that a line of x meets.
#include "native/conv/lines/parts.cuh"
#include "native/conv/lines/walk.cuh"

namespace twinfuse::native::lines {
namespace {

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

template <class T, class Taps, Before kBefore>
__global__ void __launch_bounds__(gpu::kThreads) weight_gradient_kernel(const __grid_constant__ Work work) {
  using Own = Stages<Taps::kSourcePlanes + 1>;
  Prologue<T, Taps::kSourceStride, kBefore> prologue(work);
  const Place own = own_place();
  const Layout& layout = work.layout;
  const unsigned lag = layout.whole_images ? 0 : kLag;
  Strip<1> sources(layout, 0, lag);
  Strip<0> targets(layout);
  Cursor<Taps::kSourceStride> source(layout, sources, work.launch.args[Port::kX]);
  Cursor<1> other(layout, targets, work.launch.args[Port::kDy]);
  unsigned copied = 0;
  auto ring = Own::ring([&](unsigned stage) {
    source.copy(sources.at(copied), own.in(stage));
    other.copy(targets.at(copied++), own.in(stage) + kToOther<Taps>);
  });
  const Windows<Taps> windows;
  const Place gradients(line_start() + kToOther<Taps> + in_halves<kSlabPacks>(0));
  Gradient gradient = {};
  Line dy[kSize] = {};
  const auto begin = [&](unsigned first_step) {
    sources.begin(first_step);
    targets.begin(first_step);
    copied = Own::kCount - 1;
  };
  walk<kRunSteps>(0, layout.warp_lines + lag, begin, [&](unsigned step) {
    const unsigned stage = ring.next();
    prologue.apply(own.in(stage), sources.at(step));
#pragma unroll
    for (int bundle = 0; bundle < kSlabBundles; ++bundle) {
      dy[2][bundle] = dy[1][bundle];
      dy[1][bundle] = dy[0][bundle];
      dy[0][bundle] = load_four_transposed(gradients.beside(2 * bundle).in(stage));
    }
    multiply<T>(windows, stage, dy, gradient);
  });
  await_copies();
  store_part(work, gradient);
}

template <class T, class Taps>
void start_both(const Layout& layout, const Launch& launch) {
  launch_lines(
      with_before(launch.op.prologue, [](auto before) { return weight_gradient_kernel<T, Taps, before>; }),
      std::max(Stages<Taps::kSourcePlanes + 1>::kAllBytes, kPartSharedBytes), layout, launch);
  add_stored_parts<T>(layout, launch);
}

}  // namespace

void launch_weight_gradient(const Layout& layout, const Launch& launch) {
  with_taps<false>(layout.form, [&]<class Taps>(Taps) {
    launch.op.dtype == DType::kF16 ? start_both<__half, Taps>(layout, launch)
                                   : start_both<__nv_bfloat16, Taps>(layout, launch);
  });
}

}  // namespace twinfuse::native::lines
