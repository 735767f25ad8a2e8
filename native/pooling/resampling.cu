// The ops that move values between pixels or channels.
#include "native/pooling/window.cuh"

namespace twinfuse::native {
namespace {

// The gradient gathers too, so that nothing needs atomics.
template <class P, bool kForward>
struct Resample {
  Window<P> of;
  core::ResampleAxis down, across;
  float alpha;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ static float weight(const core::ResampleAxis& axis, int own, int other) {
    return kForward ? axis.weight<float>(own, other) : axis.weight<float>(other, own);
  }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    const core::Range rows = kForward ? down.sources(at.row) : down.targets(at.row);
    const core::Range columns = kForward ? across.sources(at.column) : across.targets(at.column);
    const int height = kForward ? of.h : of.p, width = kForward ? of.w : of.q;
    float sum[P::kSize] = {};
    for (int row = rows.first; row < rows.end; ++row) {
      const float share = alpha * weight(down, at.row, row);
      for (int column = columns.first; column < columns.end; ++column) {
        const P values = of.load(kForward ? Port::kX : Port::kDy, kForward ? of.slices.x : of.slices.dy,
                                 (at.n * height + row) * width + column, at.pack);
        const float both = share * weight(across, at.column, column);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sum[i] = fmaf(both, values[i], sum[i]);
      }
    }
    of.store(kForward ? Port::kY : Port::kDx, kForward ? of.slices.y : of.slices.dx, at.pixel, at.pack,
             P::of(sum));
  }
};

// The gradient of windows that cover each pixel once and whole. A thread has one Pack of dy.
template <class P>
struct SpreadOverWindows {
  Window<P> of;
  core::ResampleAxis down, across;
  float alpha;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    const P dy = of.load(Port::kDy, of.slices.dy, at.pixel, at.pack);
    const float share = alpha * down.weight<float>(0, 0) * across.weight<float>(0, 0);
    const P dx = P::of([&](int i) { return share * dy[i]; });
    const int corner = (at.n * of.h + at.row * down.window) * of.w + at.column * across.window;
    for (int row = 0; row < down.window; ++row) {
      for (int column = 0; column < across.window; ++column)
        of.store(Port::kDx, of.slices.dx, corner + row * of.w + column, at.pack, dx);
    }
  }
};

bool covers_once(const core::ResampleAxis& axis) {
  return axis.has_window() && axis.pad == 0 && axis.window == axis.stride &&
         axis.in == axis.out * axis.window;
}

template <class P>
struct Shuffle {
  Window<P> of;
  int groups;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    using One = Pack<typename P::Scalar, 1>;
    const auto at = of.position(index);
    const int channels = of.packs * P::kSize;
    float values[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const int c = at.pack * P::kSize + i, source = c % groups * (channels / groups) + c / groups;
      values[i] = One::load(of.args[Port::kX], place_of<One>(of.slices.x, at.pixel, source, channels))[0];
    }
    of.store(Port::kY, of.slices.y, at.pixel, at.pack, P::of(values));
  }
};

template <class P>
struct Fill {
  Window<P> of;
  float value;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    of.store(Port::kY, of.slices.y, at.pixel, at.pack, P::of([&](int /*i*/) { return value; }));
  }
};

}  // namespace

void launch_resampling(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const core::Op& op = launch.op;
    const Window<P> input(launch, op.shape.input()), output(launch, op.shape.output());
    const auto alpha = static_cast<float>(op.epilogue.alpha);
    const auto down = core::ResampleAxis::down(op.resampling, op.shape),
               across = core::ResampleAxis::across(op.resampling, op.shape);
    const auto run = [&](const auto& task) { start_each(launch, task); };
    if (op.kind == core::OpKind::kFill) return run(Fill<P>{input, alpha});
    if (op.kind == core::OpKind::kShuffle) return run(Shuffle<P>{input, static_cast<int>(op.shape.groups)});
    if (op.kind == core::OpKind::kResample) return run(Resample<P, true>{output, down, across, alpha});
    if (covers_once(down) && covers_once(across))
      return run(SpreadOverWindows<P>{output, down, across, alpha});
    run(Resample<P, false>{input, down, across, alpha});
  });
}

}  // namespace twinfuse::native
