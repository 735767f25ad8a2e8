#include <cooperative_groups.h>

#include "native/common/coefficients.cuh"
#include "native/common/finalize.cuh"
#include "native/common/pivoted_sums.cuh"
#include "native/common/producers.cuh"
#include "native/norm/gradient_readers.cuh"
#include "native/norm/sm90/one_launch.hpp"

namespace twinfuse::native {
namespace {

constexpr int kMostChannels = 8 * kVector, kWarps = gpu::kThreads / 32;

// The channel whose totals this thread gets. Negative for most threads.
__device__ int own_channel(const Sweep& sweep) {
  const unsigned channels = sweep.lanes.value() * kVector, channel = blockIdx.y * channels + threadIdx.x;
  return threadIdx.x < channels && channel < sweep.packs * kVector ? static_cast<int>(channel) : -1;
}

// Adds up the sums of all threads of the cluster, in a fixed order. A block must not end before
// leave_cluster(), since the others read its share.
__device__ __forceinline__ double2 cluster_total(const Sweep& sweep, double2 (&sums)[kVector]) {
  __shared__ double2 warps[kWarps][kMostChannels], block[kMostChannels];
  const unsigned lane = threadIdx.x % 32, channels = sweep.lanes.value() * kVector;
  // Each step halves the channels that a lane holds.
  const auto halve = [&](int half) {
#pragma unroll
    for (int i = 0; i < half; ++i)
      sums[i] = {fold(sums[i].x, sums[i + half].x, 4 * half), fold(sums[i].y, sums[i + half].y, 4 * half)};
  };
  halve(4);
  halve(2);
  double2* const own = warps[threadIdx.x / 32] + sweep.lane() * kVector;
  if (sweep.lanes.value() == 4) {
    halve(1);
    own[lane / 4] = sums[0];
  } else {
    own[lane / 8 * 2] = sums[0];
    own[lane / 8 * 2 + 1] = sums[1];
  }
  double2 total;
  __syncthreads();
  const auto add_up = [&](unsigned count, const auto& part_of) {
    total = {0, 0};
#pragma unroll
    for (unsigned i = 0; i < 16; ++i)
      total += i < count && threadIdx.x < channels ? part_of(i)[threadIdx.x] : double2{0, 0};
  };
  add_up(kWarps, [&](unsigned i) { return warps[i]; });
  if (threadIdx.x < channels) block[threadIdx.x] = total;
  const cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();
  cluster.sync();
  add_up(gridDim.x, [&](unsigned i) { return cluster.map_shared_rank(&block[0], i); });
  __cluster_barrier_arrive();
  return total;
}

__device__ void leave_cluster() { __cluster_barrier_wait(); }

template <class P>
struct NormInputs {
  P x, z;
};

template <class P>
__global__ void __launch_bounds__(gpu::kThreads, 2)
    norm_kernel(Sweep sweep, const __grid_constant__ Launch launch, Finalizer finalizer) {
  __shared__ float2 folded[kMostChannels];
  const core::Args& args = launch.args;
  const int channel = own_channel(sweep);
  const Finalizer::Channel parameters = finalizer.load(max(channel, 0));
  PivotedSums<P> own;
  if (sweep.active()) {
    sweep.run_masked<8>([&](unsigned row) { return P::load(args[Port::kX], sweep.at<P>(row)); },
                        [&](const P& values, unsigned /*row*/) { own.add(values); });
  }
  double2 sums[kVector];
  own.total(sums);
  const float2 moments = centred_moments(cluster_total(sweep, sums), sweep.rows);
  if (channel >= 0) {
    const Finalizer::Result result = finalizer.compute(parameters, moments);
    folded[threadIdx.x] = {result.scale, result.bias};
    if (blockIdx.x == 0) finalizer.store(channel, result);
  }
  __syncthreads();
  if (sweep.active()) {
    float2 each[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) each[i] = folded[sweep.lane() * kVector + i];
    sweep.run_masked<4>(
        [&](unsigned row) {
          return NormInputs<P>{P::load(args[Port::kX], sweep.at<P>(row)),
                               args[Port::kZ] != nullptr ? P::load(args[Port::kZ], sweep.at<P>(row)) : P{}};
        },
        [&](const NormInputs<P>& in, unsigned row) {
          float values[kVector];
          unsigned passes = 0;
#pragma unroll
          for (int i = 0; i < kVector; ++i) {
            values[i] = fmaf(in.x[i], each[i].x, each[i].y) + in.z[i];
            passes |= (values[i] <= 0 ? 0U : 1U) << i;
          }
          activate_all(launch.op.epilogue.activation, values);
          P::of(values).store(args[Port::kY], sweep.at<P>(row));
          if (args[Port::kMask] != nullptr)
            args.as<std::uint8_t>(Port::kMask)[sweep.at<P>(row)] = static_cast<std::uint8_t>(passes);
        });
  }
  leave_cluster();
}

template <class Reader>
__global__ void __launch_bounds__(gpu::kThreads, 2)
    gradient_kernel(Sweep sweep, const __grid_constant__ Launch launch) {
  using P = typename Reader::Packed;
  __shared__ Coefficients all[kMostChannels];
  const core::Args& args = launch.args;
  const int channel = own_channel(sweep);
  const GradientFinisher finisher(launch, max(channel, 0));
  GradientSums<kVector> own;
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    sweep.run_masked<4>([&](unsigned row) { return reader.load(row); },
                        [&](const auto& loaded, unsigned row) { own.add(reader, loaded, row); });
  }
  double2 sums[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) sums[i] = {own.first[i], own.second[i]};
  const double2 total = cluster_total(sweep, sums);
  if (channel >= 0) {
    all[threadIdx.x] = finisher.coefficients_of(total);
    if (blockIdx.x == 0) finisher.write(total);
  }
  __syncthreads();
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    Coefficients each[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) each[i] = all[sweep.lane() * kVector + i];
    sweep.run_masked<4>([&](unsigned row) { return reader.load(row); },
                        [&](const auto& loaded, unsigned row) {
                          float g[kVector];
                          const P dz = reader.gradient(loaded, row, g);
                          P::of([&](int i) {
                            return bn_applied(g[i], loaded.x[i], each[i].dy, each[i].x, each[i].constant);
                          }).store(args[Port::kDx], sweep.at<P>(row));
                          if (launch.op.prologue.fork) dz.store(args[Port::kDz], sweep.at<P>(row));
                        });
  }
  leave_cluster();
}

template <class P>
auto gradient_kernel_for(const core::Op& op) {
  using core::Gate;
  if (op.has_general_stages()) return gradient_kernel<RecomputingReader<P>>;
  if (op.gate() == Gate::kNone) return gradient_kernel<GatedReader<P, Gate::kNone>>;
  return op.has_mask() ? gradient_kernel<GatedReader<P, Gate::kBits>>
                       : gradient_kernel<GatedReader<P, Gate::kRecompute>>;
}

template <class P>
void launch_as(const NormClusters& clusters, const Launch& launch) {
  const core::Geometry& g = launch.op.shape;
  const Sweep sweep{{g.c / kVector, 1U * clusters.lanes},
                    static_cast<unsigned>(g.rows()),
                    Divisor(g.h * g.w),
                    Direction::kForward};
  gpu::Grid grid(dim3(clusters.blocks, sweep.blocks_across()));
  grid.cluster = clusters.blocks;
  if (launch.op.kind == core::OpKind::kNorm)
    return start(launch, norm_kernel<P>, grid, sweep, launch, Finalizer(&launch));
  start(launch, gradient_kernel_for<P>(launch.op), grid, sweep, launch);
}

}  // namespace

void launch_norm_clusters(const NormClusters& clusters, const Launch& launch) {
  if (launch.op.dtype == DType::kF16) return launch_as<Pack<__half, kVector>>(clusters, launch);
  launch_as<Pack<__nv_bfloat16, kVector>>(clusters, launch);
}

}  // namespace twinfuse::native
