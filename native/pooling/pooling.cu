// Max and global average pooling.
#include "native/pooling/window.cuh"

namespace twinfuse::native {
namespace {

struct Taps {
  int r, s, stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w;
};

// Writes whichever of y and argmax the op has.
template <class P>
struct MaxPool {
  Window<P> of;
  Taps taps;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  // How many taps of an axis lie before position `end`.
  __device__ static int before(int end, int dilation) {
    return end <= 0 ? 0 : dilation == 1 ? end : (end + dilation - 1) / dilation;
  }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    const int top = at.row * taps.stride_h - taps.pad_top, left = at.column * taps.stride_w - taps.pad_left;
    const int first_r = before(-top, taps.dilation_h),
              last_r = min(taps.r, before(of.h - top, taps.dilation_h));
    const int first_s = before(-left, taps.dilation_w),
              last_s = min(taps.s, before(of.w - left, taps.dilation_w));
    float best[P::kSize];
    int where[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      best[i] = -INFINITY;
      where[i] = first_r * taps.s + first_s;
    }
    for (int row = first_r; row < last_r; ++row) {
      const int line = (at.n * of.h + top + row * taps.dilation_h) * of.w + left;
#pragma unroll 3
      for (int column = first_s; column < last_s; ++column) {
        const P x = of.load(Port::kX, of.slices.x, line + column * taps.dilation_w, at.pack);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) {
          if (x[i] > best[i] || isnan(x[i])) {
            best[i] = x[i];
            where[i] = row * taps.s + column;
          }
        }
      }
    }
    Pack<std::uint8_t, P::kSize> argmax;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) argmax.values[i] = static_cast<std::uint8_t>(where[i]);
    if (of.args[Port::kY] != nullptr) of.store(Port::kY, of.slices.y, at.pixel, at.pack, P::of(best));
    if (of.args[Port::kArgmax] != nullptr) argmax.store(of.args[Port::kArgmax], index);
  }
};

// Gathers from the windows that cover the pixel, so that nothing needs atomics.
template <class P, bool kDilated>
struct MaxPoolGrad {
  Window<P> of;
  Taps taps;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    const int down = at.row + taps.pad_top, across = at.column + taps.pad_left;
    const int last_p = min(of.p - 1, down / taps.stride_h), last_q = min(of.q - 1, across / taps.stride_w);
    const int dilation_h = kDilated ? taps.dilation_h : 1, dilation_w = kDilated ? taps.dilation_w : 1;
    float sum[P::kSize] = {};
    for (int row = last_p; row >= 0 && down - row * taps.stride_h < taps.r * dilation_h; --row) {
      for (int column = last_q; column >= 0 && across - column * taps.stride_w < taps.s * dilation_w;
           --column) {
        const int r = down - row * taps.stride_h, s = across - column * taps.stride_w;
        if (r % dilation_h != 0 || s % dilation_w != 0) continue;
        const int pixel = (at.n * of.p + row) * of.q + column, tap = r / dilation_h * taps.s + s / dilation_w;
        const auto argmax =
            Pack<std::uint8_t, P::kSize>::load(of.args[Port::kArgmax], pixel * of.packs + at.pack);
        const P dy = of.load(Port::kDy, of.slices.dy, pixel, at.pack);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sum[i] += argmax.values[i] == tap ? dy[i] : 0;
      }
    }
    of.store(Port::kDx, of.slices.dx, at.pixel, at.pack, P::of(sum));
  }
};

// For windows of up to 3x3 with a stride of 2. A thread has 2x2 pixels of the padded image, which no more
// than four windows cover.
template <class P>
struct HalvingMaxPoolGrad {
  Window<P> of;
  Taps taps;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    using Argmax = Pack<std::uint8_t, P::kSize>;
    const auto at = of.position(index);
    Argmax argmax[2][2] = {};
    P dy[2][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int up = i / 2, back = i % 2, row = at.row - up, column = at.column - back;
      if (row < 0 || row >= of.p || column < 0 || column >= of.q || 2 * up >= taps.r || 2 * back >= taps.s)
        continue;
      const int pixel = (at.n * of.p + row) * of.q + column;
      argmax[up][back] = Argmax::load(of.args[Port::kArgmax], pixel * of.packs + at.pack);
      dy[up][back] = of.load(Port::kDy, of.slices.dy, pixel, at.pack);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sum[P::kSize] = {};
#pragma unroll
      for (int window = 0; window < 4; ++window) {
        const int up = window / 2, back = window % 2, r = i / 2 + 2 * up, s = i % 2 + 2 * back;
        if (r > 2 || s > 2 || s >= taps.s) continue;
#pragma unroll
        for (int c = 0; c < P::kSize; ++c)
          sum[c] += argmax[up][back].values[c] == r * taps.s + s ? dy[up][back][c] : 0;
      }
      const int row = 2 * at.row + i / 2 - taps.pad_top, column = 2 * at.column + i % 2 - taps.pad_left;
      if (row >= 0 && row < of.h && column >= 0 && column < of.w)
        of.store(Port::kDx, of.slices.dx, (at.n * of.h + row) * of.w + column, at.pack, P::of(sum));
    }
  }
};

template <class P>
struct AvgPool {
  Window<P> of;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    constexpr int kRun = 64;  // Pixels summed in f32 before they go to the f64 total.
    const auto at = of.position(index);
    const int pixels = of.h * of.w;
    double total[P::kSize] = {};
    for (int start = 0; start < pixels; start += min(kRun, pixels - start)) {
      float sum[P::kSize] = {};
#pragma unroll 8
      for (int pixel = 0; pixel < min(kRun, pixels - start); ++pixel) {
        const P x = of.load(Port::kX, of.slices.x, at.n * pixels + start + pixel, at.pack);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sum[i] += x[i];
      }
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) total[i] += sum[i];
    }
    float means[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) means[i] = static_cast<float>(total[i] / pixels);
    of.store(Port::kY, of.slices.y, at.pixel, at.pack, P::of(means));
  }
};

template <class P>
struct AvgPoolGrad {
  Window<P> of;

  __host__ __device__ std::int64_t count() const { return of.threads; }

  __device__ void apply(std::int64_t index) const {
    const auto at = of.position(index);
    const P dy = of.load(Port::kDy, of.slices.dy, at.n, at.pack);
    const float share = 1.0F / static_cast<float>(of.h * of.w);
    float dx[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) dx[i] = dy[i] * share;
    of.store(Port::kDx, of.slices.dx, at.pixel, at.pack, P::of(dx));
  }
};

}  // namespace

void launch_pooling(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const core::Geometry& g = launch.op.shape;
    const core::OpKind kind = launch.op.kind;
    const Window<P> input(launch, g.input());
    const Taps taps{g.r, g.s, g.stride_h, g.stride_w, g.pad_top, g.pad_left, g.dilation_h, g.dilation_w};
    const auto run = [&](const auto& task) { start_each(launch, task); };
    if (kind == core::OpKind::kAvgPool) return run(AvgPool<P>{{launch, {.n = g.n}}});
    if (kind == core::OpKind::kAvgPoolGrad) return run(AvgPoolGrad<P>{input});
    if (kind != core::OpKind::kMaxPoolGrad) return run(MaxPool<P>{{launch, g.output()}, taps});
    if (g.dilation_h > 1 || g.dilation_w > 1) return run(MaxPoolGrad<P, true>{input, taps});
    if (g.stride_h != 2 || g.stride_w != 2 || g.r > 3 || g.s > 3)
      return run(MaxPoolGrad<P, false>{input, taps});
    run(HalvingMaxPoolGrad<P>{
        {launch, {.n = g.n, .h = (g.h + g.pad_top + 1) / 2, .w = (g.w + g.pad_left + 1) / 2}}, taps});
  });
}

}  // namespace twinfuse::native
