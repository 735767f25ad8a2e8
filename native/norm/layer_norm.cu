// Layer norm. A warp, or for long rows a block, goes over one row several times, all but the first from
// cache.
#include "native/common/channel_sums.cuh"

namespace twinfuse::native {
namespace {

template <class P, int kTeam>
class Row {
 public:
  __device__ explicit Row(const core::Geometry& shape)
      : index(blockIdx.x * (gpu::kThreads / kTeam) + threadIdx.x / kTeam), packs_(shape.c / P::kSize) {}

  // Calls body(index of the Pack in the tensor, its index in the row).
  template <class Body>
  __device__ void each(const Body& body) const {
#pragma unroll 4
    for (unsigned pack = threadIdx.x % kTeam; pack < packs_; pack += kTeam) body(index * packs_ + pack, pack);
  }

  // The team's sum over the row's length. Every thread of the team must call it.
  __device__ float mean(float sum) const {
    sum = warp_sum(sum);
    if constexpr (kTeam > 32) {
      __shared__ float warps[kTeam / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
      __syncthreads();
      sum = 0;
      for (const float part : warps) sum += part;
    }
    return sum / static_cast<float>(packs_ * P::kSize);
  }

  const unsigned index;

 private:
  unsigned packs_;
};

template <class P, int kTeam>
__global__ void __launch_bounds__(gpu::kThreads) forward_kernel(const __grid_constant__ Launch launch) {
  using Floats = Pack<float, P::kSize>;
  const core::Args& args = launch.args;
  const Row<P, kTeam> row(launch.op.shape);
  if (row.index >= launch.op.shape.rows()) return;
  float sum = 0, squares = 0;
  row.each([&](unsigned at, unsigned /*pack*/) {
    const P x = P::load(args[Port::kX], at);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) sum += x[i];
  });
  const float mean = row.mean(sum);
  row.each([&](unsigned at, unsigned /*pack*/) {
    const P x = P::load(args[Port::kX], at);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  });
  const float invstd = rsqrtf(row.mean(squares) + static_cast<float>(launch.op.eps));
  row.each([&](unsigned at, unsigned pack) {
    const Floats gamma = Floats::load(args[Port::kGamma], pack), beta = Floats::load(args[Port::kBeta], pack);
    const P x = P::load(args[Port::kX], at);
    P::of([&](int i) { return fmaf((x[i] - mean) * invstd, gamma[i], beta[i]); }).store(args[Port::kY], at);
  });
  if (launch.op.mode != Mode::kTrain || threadIdx.x % kTeam != 0) return;
  args.as<float>(Port::kMean)[row.index] = mean;
  args.as<float>(Port::kInvStd)[row.index] = invstd;
}

template <class P, int kTeam>
__global__ void __launch_bounds__(gpu::kThreads)
    input_gradient_kernel(const __grid_constant__ Launch launch) {
  using Floats = Pack<float, P::kSize>;
  const core::Args& args = launch.args;
  const Row<P, kTeam> row(launch.op.shape);
  if (row.index >= launch.op.shape.rows()) return;
  const float mean = args.as<float>(Port::kMean)[row.index],
              invstd = args.as<float>(Port::kInvStd)[row.index];
  // Calls use(i, dy * gamma, xhat) for each element of a Pack. The product is rounded alike in both passes,
  // or its mean would not cancel it, and invstd would magnify what is left.
  const auto visit = [&](unsigned at, unsigned pack, const auto& use) {
    const P x = P::load(args[Port::kX], at), dy = P::load(args[Port::kDy], at);
    const Floats gamma = Floats::load(args[Port::kGamma], pack);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) use(i, __fmul_rn(dy[i], gamma[i]), (x[i] - mean) * invstd);
  };
  float shift = 0, slope = 0;
  row.each([&](unsigned at, unsigned pack) {
    visit(at, pack, [&](int /*i*/, float g, float xhat) {
      shift += g;
      slope = fmaf(g, xhat, slope);
    });
  });
  shift = row.mean(shift);
  slope = row.mean(slope);
  row.each([&](unsigned at, unsigned pack) {
    float dx[P::kSize];
    visit(at, pack, [&](int i, float g, float xhat) { dx[i] = invstd * (g - shift - xhat * slope); });
    P::of(dx).store(args[Port::kDx], at);
  });
}

template <class P>
struct RowInputs {
  P x, dy;
  float mean, invstd;
};

template <class P>
__global__ void __launch_bounds__(gpu::kThreads, 2) parameter_gradient_kernel(Sweep sweep, Launch launch) {
  const core::Args& args = launch.args;
  float dbeta[P::kSize] = {}, dgamma[P::kSize] = {};
  if (sweep.active()) {
    sweep.run(
        [&](unsigned row) {
          return RowInputs<P>{P::load(args[Port::kX], sweep.at<P>(row)),
                              P::load(args[Port::kDy], sweep.at<P>(row)), args.as<float>(Port::kMean)[row],
                              args.as<float>(Port::kInvStd)[row]};
        },
        [&](const RowInputs<P>& in, unsigned /*row*/) {
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) {
            dbeta[i] += in.dy[i];
            dgamma[i] = fmaf(in.dy[i], (in.x[i] - in.mean) * in.invstd, dgamma[i]);
          }
        });
  }
  store_block_sums(sweep, dbeta, dgamma, launch.workspace);
}

struct WriteParameterGradients {
  const Launch& launch;
  unsigned c;

  __device__ WriteParameterGradients(const Launch& of, unsigned channel) : launch(of), c(channel) {}
  __device__ void write(double2 total) const {
    launch.args.as<float>(Port::kDBeta)[c] = static_cast<float>(total.x);
    launch.args.as<float>(Port::kDGamma)[c] = static_cast<float>(total.y);
  }
};

template <class P, int kTeam>
void launch_rows(const Launch& launch) {
  const auto kernel =
      launch.op.kind == core::OpKind::kLayerNorm ? forward_kernel<P, kTeam> : input_gradient_kernel<P, kTeam>;
  kernel<<<gpu::blocks_for(launch.op.shape.rows() * kTeam, INT32_MAX), gpu::kThreads, 0,
           gpu::cuda_stream(launch.stream)>>>(launch);
  gpu::check(cudaGetLastError(), "A layer norm kernel");
}

}  // namespace

void launch_layer_norm(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    (launch.op.shape.c / P::kSize < gpu::kThreads ? launch_rows<P, 32>
                                                  : launch_rows<P, gpu::kThreads>)(launch);
    if (launch.op.kind == core::OpKind::kLayerNorm) return;
    finish_sums<WriteParameterGradients>(
        launch, launch.op.shape.c,
        launch_sweep(parameter_gradient_kernel<P>, P::kSize, Direction::kReverse, launch), launch);
  });
}

}  // namespace twinfuse::native
