// Max and global average pooling. Each thread writes one Pack.
#include "native/common/pack.cuh"

namespace twinfuse::native {
namespace {

// The geometry in 32 bits, with channels counted in Packs.
struct Pool {
  core::Args args;
  int n, h, w, packs, p, q, r, s, stride_h, stride_w, pad_top, pad_left;

  struct Position {
    int n, row, column, pack;
  };
  __device__ Position position(unsigned index, unsigned height, unsigned width) const {
    const unsigned pixel = index / packs, line = pixel / width;
    return {static_cast<int>(line / height), static_cast<int>(line % height), static_cast<int>(pixel % width),
            static_cast<int>(index % packs)};
  }
};

template <class P>
struct MaxPool : Pool {
  __host__ __device__ std::int64_t count() const { return std::int64_t{n} * p * q * packs; }

  __device__ void apply(std::int64_t index) const {
    const Position at = position(index, p, q);
    const int top = at.row * stride_h - pad_top, left = at.column * stride_w - pad_left;
    const int first_r = max(0, -top), first_s = max(0, -left), last_r = min(r, h - top),
              last_s = min(s, w - left);
    float best[P::kSize];
    int where[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      best[i] = -INFINITY;
      where[i] = first_r * s + first_s;
    }
    for (int row = first_r; row < last_r; ++row) {
#pragma unroll 3
      for (int column = first_s; column < last_s; ++column) {
        const P x = P::load(args[Port::kX], ((at.n * h + top + row) * w + left + column) * packs + at.pack);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) {
          if (x[i] > best[i] || isnan(x[i])) {
            best[i] = x[i];
            where[i] = row * s + column;
          }
        }
      }
    }
    P y;
    Pack<std::uint8_t, P::kSize> argmax;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      y.set(i, best[i]);
      argmax.values[i] = static_cast<std::uint8_t>(where[i]);
    }
    y.store(args[Port::kY], index);
    argmax.store(args[Port::kArgmax], index);
  }
};

// Gathers from the windows that cover the pixel, so that nothing needs atomics.
template <class P>
struct MaxPoolGrad : Pool {
  __host__ __device__ std::int64_t count() const { return std::int64_t{n} * h * w * packs; }

  __device__ void apply(std::int64_t index) const {
    const Position at = position(index, h, w);
    const int down = at.row + pad_top, across = at.column + pad_left;
    const int last_p = min(p - 1, down / stride_h), last_q = min(q - 1, across / stride_w);
    float sum[P::kSize] = {};
    for (int row = last_p; row >= 0 && down - row * stride_h < r; --row) {
      for (int column = last_q; column >= 0 && across - column * stride_w < s; --column) {
        const unsigned pooled = ((at.n * p + row) * q + column) * packs + at.pack;
        const int tap = (down - row * stride_h) * s + across - column * stride_w;
        const auto argmax = Pack<std::uint8_t, P::kSize>::load(args[Port::kArgmax], pooled);
        const P dy = P::load(args[Port::kDy], pooled);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sum[i] += argmax.values[i] == tap ? dy[i] : 0;
      }
    }
    P dx;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) dx.set(i, sum[i]);
    dx.store(args[Port::kDx], index);
  }
};

template <class P>
struct AvgPool : Pool {
  __host__ __device__ std::int64_t count() const { return std::int64_t{n} * packs; }

  __device__ void apply(std::int64_t index) const {
    constexpr int kRun = 64;  // Pixels summed in f32 before they go to the f64 total.
    const Position at = position(index, 1, 1);
    const int pixels = h * w;
    double total[P::kSize] = {};
    for (int start = 0; start < pixels; start += min(kRun, pixels - start)) {
      float sum[P::kSize] = {};
#pragma unroll 8
      for (int pixel = 0; pixel < min(kRun, pixels - start); ++pixel) {
        const P x = P::load(args[Port::kX], (at.n * pixels + start + pixel) * packs + at.pack);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sum[i] += x[i];
      }
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) total[i] += sum[i];
    }
    P y;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) y.set(i, static_cast<float>(total[i] / pixels));
    y.store(args[Port::kY], index);
  }
};

template <class P>
struct AvgPoolGrad : Pool {
  __host__ __device__ std::int64_t count() const { return std::int64_t{n} * h * w * packs; }

  __device__ void apply(std::int64_t index) const {
    const Position at = position(index, h, w);
    const P dy = P::load(args[Port::kDy], at.n * packs + at.pack);
    const float share = 1.0F / static_cast<float>(h * w);
    P dx;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) dx.set(i, dy[i] * share);
    dx.store(args[Port::kDx], index);
  }
};

}  // namespace

void launch_pooling(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const core::Geometry& g = launch.op.shape;
    const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
    const Pool pool{launch.args,   narrow(g.n),   narrow(g.h), narrow(g.w), narrow(g.c / P::kSize),
                    narrow(g.p()), narrow(g.q()), g.r,         g.s,         g.stride_h,
                    g.stride_w,    g.pad_top,     g.pad_left};
    const auto run = [&](const auto& task) { gpu::for_each(task, "A pooling kernel", launch.stream); };
    switch (launch.op.kind) {
      case core::OpKind::kMaxPool:
        return run(MaxPool<P>{pool});
      case core::OpKind::kMaxPoolGrad:
        return run(MaxPoolGrad<P>{pool});
      case core::OpKind::kAvgPool:
        return run(AvgPool<P>{pool});
      default:
        return run(AvgPoolGrad<P>{pool});
    }
  });
}

}  // namespace twinfuse::native
