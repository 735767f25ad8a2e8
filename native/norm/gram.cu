// The small matrices of a batch norm in the Gram form, in f32. src/ops/op.hpp has the formulas.
#include "native/common/finalize.cuh"
#include "native/common/sweep.cuh"
#include "native/common/warp_sums.cuh"
#include "native/norm/gram.hpp"

namespace twinfuse::native {
namespace {

constexpr int kBlock = 512, kWarps = kBlock / 32;
constexpr int kRows = 4;  // Of the result, for each block. A Quad holds one term of each.
constexpr int kColumns =
    kBlock / kRows;  // Of one pass, in which a thread gets one element and a lane reads one Quad.

struct Sizes {
  __device__ explicit Sizes(const Launch& launch)
      : c(static_cast<int>(launch.op.shape.c)),
        k(static_cast<int>(launch.op.shape.k)),
        per_pixel(1 / static_cast<float>(launch.op.shape.rows())) {}
  int c, k;
  float per_pixel;
};

// The block's share of a product: kRows rows, whose left factor is in shared memory.
struct RowBlock {
  Quad parts[kWarps][kRows][32];
  float totals[kWarps];

  __device__ static int row() { return threadIdx.x / kColumns; }
  __device__ static int column() { return threadIdx.x % kColumns; }

  // The element at row() and first + column(). right(j, quad) gives four neighbours in row j of the right
  // factor.
  template <unsigned kInFlight, class Right>
  __device__ float multiply(const Quad* left, int terms, int first, int columns, const Right& right) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = first / 4 + lane;
    Quad sums[kRows] = {};
    if (4 * quad < columns) {
      in_flight<kInFlight>(
          warp, kWarps, terms, [&](unsigned j) { return right(j, quad); },
          [&](const auto& values, unsigned j) {
            const Quad factors = Quad::load(left, j);
#pragma unroll
            for (int i = 0; i < 4 * kRows; ++i)
              sums[i / 4].values[i % 4] = fmaf(factors[i / 4], values[i % 4], sums[i / 4][i % 4]);
          });
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i].store(parts[warp][i], lane);
    __syncthreads();
    float total = 0;
    for (const auto& part : parts) total += part[row()][column() / 4][column() % 4];
    return total;
  }

  // Over the threads of each row().
  __device__ float sum(float value) {
    constexpr int kWarpsARow = kWarps / kRows;
    value = warp_sum(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (int i = 0; i < kWarpsARow; ++i) total += totals[row() * kWarpsARow + i];
    return total;
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock, 2)
    moments_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Finalizer finalizer) {
  extern __shared__ Quad left[];
  __shared__ RowBlock block;
  const Sizes n(launch);
  const auto floats = [&](Port port) { return launch.args.as<float>(port); };
  const int k = blockIdx.x * kRows + block.row();
  const Finalizer::Channel own = finalizer.load(k);
  float mean = 0, shift = 0, variance = 0;
  for (int c = block.column(); c < n.c; c += kColumns) {
    const float w = left[c].values[block.row()] =
        static_cast<float>(launch.args.as<T>(Port::kW)[k * n.c + c]);
    mean = fmaf(w, floats(Port::kSums)[c], mean);
    shift = fmaf(w, floats(Port::kPivot)[c], shift);
  }
  mean = block.sum(mean) * n.per_pixel;
  shift = block.sum(shift);
  for (int first = 0; first < n.c; first += kColumns) {
    const float product = block.multiply<4>(left, n.c, first, n.c, [&](int j, int quad) {
      return Quad::load(floats(Port::kProducts), j * n.c / 4 + quad);
    });
    const int c = first + block.column();
    if (c >= n.c) continue;
    const float w_cov = floats(Port::kWCov)[k * n.c + c] =
        fmaf(-mean, floats(Port::kSums)[c], product) * n.per_pixel;
    variance = fmaf(w_cov, left[c][block.row()], variance);
  }
  variance = block.sum(variance);
  if (block.column() != 0) return;
  const float2 moments{mean, core::relu(variance) * static_cast<float>(launch.op.shape.rows())};
  floats(Port::kMoment1)[k] = moments.x;
  floats(Port::kMoment2)[k] = moments.y;
  floats(Port::kShift)[k] = shift;
  finalizer.store(k, finalizer.compute(own, moments, shift));
}

// A warp takes one output channel.
template <class T>
__global__ void __launch_bounds__(gpu::kThreads) weights_kernel(const __grid_constant__ Launch launch) {
  const Sizes n(launch);
  const core::Args& args = launch.args;
  const auto floats = [&](Port port) { return args.as<float>(port); };
  const int k = (blockIdx.x * gpu::kThreads + threadIdx.x) / 32, quads = n.c / 4;
  const float invstd = floats(Port::kInvStd)[k], scale = floats(Port::kGamma)[k] * invstd;
  const float mean_gradient = floats(Port::kDBeta)[k] * n.per_pixel;
  const auto centred = [&](int quad) {
    Quad products = Quad::load(args[Port::kProducts], k * quads + quad);
    const Quad sums = Quad::load(args[Port::kSums], quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) products.values[i] = fmaf(-mean_gradient, sums[i], products[i]);
    return products;
  };
  float dgamma = 0;
  for (int quad = threadIdx.x % 32; quad < quads; quad += 32) {
    const Quad g = centred(quad);
    const auto w = Pack<T, 4>::load(args[Port::kW], k * quads + quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) dgamma = fmaf(g[i], w[i], dgamma);
  }
  dgamma = warp_sum(dgamma) * invstd;
  if (threadIdx.x % 32 == 0) floats(Port::kDGamma)[k] = dgamma;
  for (int quad = threadIdx.x % 32; quad < quads; quad += 32) {
    const Quad g = centred(quad), w_cov = Quad::load(args[Port::kWCov], k * quads + quad);
    const auto w = Pack<T, 4>::load(args[Port::kW], k * quads + quad);
    Pack<T, 4>::of([&](int i) {
      return scale * fmaf(-invstd * dgamma, w_cov[i], g[i]);
    }).store(args[Port::kDw], k * quads + quad);
    Pack<T, 4>::of([&](int i) { return scale * w[i]; }).store(args[Port::kScaledW], k * quads + quad);
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock, 1) correction_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ Quad left[];
  __shared__ RowBlock block;
  const Sizes n(launch);
  const core::Args& args = launch.args;
  const auto floats = [&](Port port) { return args.as<float>(port); };
  const int c = blockIdx.x * kRows + block.row();
  Quad gradients = {};
  // A thread takes all rows of a term, which lie side by side.
#pragma unroll 2
  for (int k = threadIdx.x; k < n.k; k += kBlock) {
    const auto w = Pack<T, kRows>::load(args[Port::kW], k * n.c / kRows + blockIdx.x),
               scaled_w = Pack<T, kRows>::load(args[Port::kScaledW], k * n.c / kRows + blockIdx.x);
    const float invstd = floats(Port::kInvStd)[k], dbeta = floats(Port::kDBeta)[k];
    const float slope = -floats(Port::kGamma)[k] * invstd * invstd * floats(Port::kDGamma)[k] * n.per_pixel;
    Quad::of([&](int i) { return slope * w[i]; }).store(left, k);
    gradients = Quad::of([&](int i) { return fmaf(dbeta, scaled_w[i], gradients[i]); });
  }
  gradients.store(block.parts, threadIdx.x);
  __syncthreads();
  float size = 0, gradient = 0, cancelled = 0;
  for (int k = block.column(); k < n.k; k += kColumns) size += fabsf(left[k].values[block.row()]);
  for (int i = block.column(); i < kBlock; i += kColumns)
    gradient += (&block.parts[0][0][0])[i].values[block.row()];
  const float scale =
      block.sum(size) / sqrtf(static_cast<float>(n.k)) + static_cast<float>(core::smallest(DType::kF32));
  for (int first = 0; first < n.c; first += kColumns) {
    const float q = block.multiply<16>(left, n.k, first, n.c, [&](int k, int quad) {
      return Pack<T, 4>::load(args[Port::kW], k * n.c / 4 + quad);
    });
    const int j = first + block.column();
    if (j >= n.c) continue;
    // The bias is made for the correction as stored, so that the input's mean cancels.
    const T stored = args.as<T>(Port::kCorrection)[c * n.c + j] = static_cast<T>(q / scale);
    cancelled = fmaf(static_cast<float>(stored), floats(Port::kSums)[j], cancelled);
  }
  const float bias = -block.sum(fmaf(scale, cancelled, gradient)) * n.per_pixel;
  if (block.column() != 0) return;
  floats(Port::kScale)[c] = scale;
  floats(Port::kBias)[c] = bias;
}

template <class T>
void launch_as(const Launch& launch, int most_channels) {
  const core::Geometry& g = launch.op.shape;
  if (launch.op.kind == core::OpKind::kGramWeights)
    return start(launch, weights_kernel<T>, gpu::blocks_for(g.k * 32), launch);
  const auto multiply = [&](auto kernel, std::int64_t rows, std::int64_t terms, const auto&... more) {
    const auto bytes = static_cast<int>(terms * sizeof(Quad));
    if (bytes + sizeof(RowBlock) > 48 << 10) gpu::allow_shared_memory(kernel, most_channels * sizeof(Quad));
    start(launch, kernel, {rows / kRows, kBlock, bytes}, launch, more...);
  };
  if (launch.op.kind == core::OpKind::kGramMoments)
    return multiply(moments_kernel<T>, g.k, g.c, Finalizer(launch.finalize));
  multiply(correction_kernel<T>, g.c, g.k);
}

}  // namespace

int most_gram_channels(const gpu::Hardware& hardware) {
  const auto room = static_cast<int>((hardware.block_shared_bytes - sizeof(RowBlock)) / sizeof(Quad));
  return std::min(room / kVector * kVector, 4096);
}

void launch_gram(const Launch& launch) {
  const auto launch_typed = launch.op.dtype == DType::kF16 ? launch_as<__half> : launch_as<__nv_bfloat16>;
  launch_typed(launch, most_gram_channels(launch.hardware));
}

}  // namespace twinfuse::native
