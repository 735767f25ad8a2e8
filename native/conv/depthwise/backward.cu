// Both gradients of a depthwise convolution. A pixel of x meets the same pixels of dy in each, so a thread
// keeps those in its registers, and reads x and dy once.
#include "native/common/norm_input.cuh"
#include "native/common/producers.cuh"
#include "native/conv/depthwise/strips.cuh"

namespace twinfuse::native::depthwise {
namespace {

// The part of dy that a row of the strip is in. A strip starts where the filter's middle tap meets a pixel of
// dy, and places count from that pixel.
template <class F>
struct Window {
  static constexpr int kMiddle = F::kSize / 2, kFirst = -(kMiddle / F::kStride),
                       kReach = (kMiddle + F::kColumns - 1) / F::kStride - kFirst + 1;

  // Drops the top row.
  __device__ __forceinline__ void advance(const typename F::Word (&bottom)[kReach]) {
#pragma unroll
    for (int row = 0; row < F::kDepth; ++row) {
#pragma unroll
      for (int j = 0; j < kReach; ++j) {
#pragma unroll
        for (int i = 0; i < F::kChannels; ++i)
          dy[row][j][i] = row + 1 < F::kDepth ? dy[row + 1][j][i] : bottom[j][i];
      }
    }
  }

  // Calls body(j, r, s, i, dy) for each tap of each column j and channel i. `phase` is the row's place within
  // the stride.
  template <int kPhase = 0, class Body>
  __device__ __forceinline__ void for_each_tap(int phase, const Body& body) const {
    if constexpr (kPhase + 1 < F::kStride) {
      if (phase != kPhase) return for_each_tap<kPhase + 1>(phase, body);
    }
#pragma unroll
    for (int r = (kMiddle + kPhase) % F::kStride; r < F::kSize; r += F::kStride) {
#pragma unroll
      for (int j = 0; j < F::kColumns; ++j) {
#pragma unroll
        for (int s = 0; s < F::kSize; ++s) {
          if ((kMiddle + j - s) % F::kStride != 0) continue;
#pragma unroll
          for (int i = 0; i < F::kChannels; ++i) {
            body(
                j, r, s, i,
                dy[(kMiddle + kPhase - r) / F::kStride - kFirst][(kMiddle + j - s) / F::kStride - kFirst][i]);
          }
        }
      }
    }
  }

  float dy[F::kDepth][kReach][F::kChannels] = {};
};

// What follows the data gradient: the activation's derivative, and the sums of the norm before that.
template <class F>
class Epilogue {
  using X = Rows<F, F::kColumns>;
  static constexpr int kValues = F::kColumns * F::kChannels;

 public:
  __device__ Epilogue(const Launch& launch, const Columns& columns)
      : launch_(launch), norm_([&](Port port) { return channel_values<F>(launch, port, columns); }) {}

  // A row is summed first, which keeps the f32 chains short.
  __device__ __forceinline__ void store(const X& rows, int row, const typename X::Values& x,
                                        typename X::Values& dx, float2 (&sums)[F::kChannels]) const {
    const bool gates = launch_.op.epilogue.bn_sums;
    typename X::Words result;
    const auto round = [&] {
#pragma unroll
      for (int j = 0; j < F::kColumns; ++j) result[j] = F::rounded(dx + j * F::kChannels);
    };
    round();
    if (gates) {
      X::widen(result, dx);
      float u[kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i) u[i] = norm_.normalized(x[i], i % F::kChannels);
      chain_all(launch_.op.epilogue.activation.with(core::Gate::kRecompute), u, 0, dx);
      round();
    }
    rows.store(launch_.args[Port::kDx], row, result);
    if (!gates) return;
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) {
      float2 own{};
#pragma unroll
      for (int j = 0; j < F::kColumns; ++j) {
        const float gated = (rows.has_column(j) ? result[j] : typename F::Word{})[i];
        own = {own.x + gated, fmaf(gated, norm_.centred(x[j * F::kChannels + i], i), own.y)};
      }
      sums[i] = {sums[i].x + own.x, sums[i].y + own.y};
    }
  }

 private:
  const Launch& launch_;
  NormInput<F::kChannels> norm_;
};

// Every thread of the block must call it. The workspace becomes [blocks, channels, taps].
template <class F>
__device__ __forceinline__ void store_filter_sums(const Columns& columns, const typename F::Filter& dw,
                                                  void* workspace) {
  constexpr int kTaps = F::kSize * F::kSize, kValues = F::kChannels * kTaps;
  __shared__ float shared[kBlockThreads * kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    shared[threadIdx.x * kValues + i] = dw[i % kTaps / F::kSize][i % F::kSize][i / kTaps];
  __syncthreads();
  const unsigned lanes = columns.lanes.value(), first = blockIdx.y * lanes;
  for (unsigned i = threadIdx.x; i < min(lanes, columns.packs - first) * kValues; i += kBlockThreads) {
    float total = 0;
    for (unsigned slot = 0; slot < columns.slots; ++slot) total += shared[slot * lanes * kValues + i];
    static_cast<float*>(workspace)[(blockIdx.x * columns.packs + first) * kValues + i] = total;
  }
}

struct Gradients {
  Strips strips;
  Launch data, weights;
  Producer norm;
  void *x, *dy;  // There may be no x.
  int dy_height, dy_width;
};

// The rows of dy that a strip reads. With `kApplies` they come from a kBnApply.
template <class F, bool kApplies>
class Gradient {
  static constexpr int kReach = Window<F>::kReach;
  using Dy = Rows<F, kReach>;

 public:
  struct Row {
    typename Dy::Words dy = {}, x = {};
  };

  __device__ Gradient(const Gradients& work, unsigned image, int left)
      : work_(work), rows_(work.strips, image, work.dy_height, work.dy_width, left) {
#pragma unroll
    for (int i = 0; i < 3 && kApplies; ++i)
      constants_[i] = F::Wide::load(work.norm.constants[i], work.strips.pack());
  }

  __device__ __forceinline__ void load(int row, Row& to) const {
    if (exists(row)) {
      rows_.load(work_.dy, row, to.dy);
      if (kApplies) rows_.load(work_.norm.x, row, to.x);
    } else if (!kApplies) {
      to = {};
    }
  }

  // Strips that overlap write the same values.
  __device__ __forceinline__ void advance(Window<F>& window, int row, const Row& loaded) const {
    typename Dy::Words words;
#pragma unroll
    for (int j = 0; j < kReach && kApplies; ++j) {
      float values[F::kChannels];
#pragma unroll
      for (int i = 0; i < F::kChannels; ++i)
        values[i] =
            bn_applied(loaded.dy[j][i], loaded.x[j][i], constants_[0][i], constants_[1][i], constants_[2][i]);
      const typename F::Word word = F::rounded(values);
      words[j] = exists(row) && rows_.has_column(j) ? word : typename F::Word{};
    }
    if (kApplies && work_.norm.result != nullptr && exists(row)) rows_.store(work_.norm.result, row, words);
    if (kApplies) return window.advance(words);
    window.advance(loaded.dy);
  }

 private:
  __device__ bool exists(int row) const { return row >= 0 && row < work_.dy_height; }

  const Gradients& work_;
  Dy rows_;
  typename F::Wide constants_[3];
};

template <class F, bool kApplies>
__global__ void __launch_bounds__(kBlockThreads, F::kResident)
    backward_kernel(const __grid_constant__ Gradients work) {
  using W = Window<F>;
  using X = Rows<F, F::kColumns>;
  using Dy = Gradient<F, kApplies>;
  const Strips& strips = work.strips;
  const Launch &data = work.data, &weights = work.weights;
  const core::Geometry& g = data.op.shape;
  const bool has_dx = data.args[Port::kDx] != nullptr, has_dw = weights.args[Port::kDw] != nullptr;
  typename F::Filter dw = {};
  float2 sums[F::kChannels] = {};
  if (strips.has_pack()) {
    typename F::Filter filter;
    load_filter<F>(data, strips, filter);
    const Epilogue<F> epilogue(data, strips);
    const auto scale = channel_values<F>(weights, Port::kScale, strips),
               bias = channel_values<F>(weights, Port::kBias, strips);
    strips.for_each<F::kColumns>([&](unsigned image, int top, int bottom, int left) {
      const auto first_of_dy = [](int place) { return (place - W::kMiddle) / F::kStride + W::kFirst; };
      const X x(strips, image, g.h, g.w, left);
      const Dy dy(work, image, first_of_dy(left + g.pad_left));
      const int first_row = first_of_dy(top + g.pad_top);
      int dy_row = first_row + F::kDepth - 1;
      typename X::Words next_x = {};
      typename Dy::Row next_dy, early[F::kDepth - 1];
#pragma unroll
      for (int i = 0; i < F::kDepth - 1; ++i) dy.load(first_row + i, early[i]);
      dy.load(dy_row, next_dy);
      if (work.x != nullptr && top >= 0) x.load(work.x, top, next_x);
      W window;
#pragma unroll
      for (int i = 0; i < F::kDepth - 1; ++i) dy.advance(window, first_row + i, early[i]);
#pragma unroll 1
      for (int row = top; row < bottom; ++row) {
        const int phase = (row - top) % F::kStride;
        if (phase == 0) {
          dy.advance(window, dy_row, next_dy);
          if (row + F::kStride < bottom) dy.load(++dy_row, next_dy);
        }
        typename X::Values own;
        X::widen(next_x, own);
        if (work.x != nullptr && row + 1 < bottom) x.load(work.x, row + 1, next_x);
        if (row < 0) continue;
        if (has_dx) {
          typename X::Values dx = {};
          window.for_each_tap(phase, [&](int j, int r, int s, int i, float gradient) {
            dx[j * F::kChannels + i] = fmaf(gradient, filter[r][s][i], dx[j * F::kChannels + i]);
          });
          epilogue.store(x, row, own, dx, sums);
        }
        if (!has_dw) continue;
        const core::Prologue& prologue = weights.op.prologue;
        if (prologue.affine) x.apply_prologue(prologue.activation, scale, bias, own);
        window.for_each_tap(phase, [&](int j, int r, int s, int i, float gradient) {
          dw[r][s][i] = fmaf(gradient, own[j * F::kChannels + i], dw[r][s][i]);
        });
      }
    });
  }
  if (has_dw) store_filter_sums<F>(strips, dw, weights.workspace);
  if (!data.op.epilogue.bn_sums) return;
  double2 totals[F::kChannels];
#pragma unroll
  for (int i = 0; i < F::kChannels; ++i) totals[i] = {sums[i].x, sums[i].y};
  store_block_sums(strips, totals, data.workspace);
}

}  // namespace

void launch_backward(const Layout& layout, const Launch& data, const Launch& weights, const Producer& norm) {
  const auto either = [&](Port port) {
    return data.args[port] != nullptr ? data.args[port] : weights.args[port];
  };
  const core::Geometry& g = data.op.shape;
  const Gradients work{Strips(layout),
                       data,
                       weights,
                       norm,
                       either(Port::kX),
                       norm.input_or(either(Port::kDy)),
                       static_cast<int>(g.p()),
                       static_cast<int>(g.q())};
  with_form<true>(data.op, [&]<class F>(F /*form*/) {
    start(data, norm.exists() ? backward_kernel<F, true> : backward_kernel<F, false>, work.strips.grid(),
          work);
  });
}

}  // namespace twinfuse::native::depthwise
