// Batch statistics, and folding them into a scale and a bias.
#include "native/common/channel_sums.cuh"
#include "native/common/pivoted_sums.cuh"

namespace twinfuse::native {
namespace {

template <class P>
__global__ void __launch_bounds__(gpu::kThreads) statistics_kernel(Sweep sweep, Launch launch) {
  PivotedSums<P> own;
  if (sweep.active()) {
    sweep.run(
        [&](unsigned row) { return P::load(launch.args[Port::kX], sweep.at<P>(row, launch.op.slices.x)); },
        [&](const P& values, unsigned /*row*/) { own.add(values); });
  }
  double2 sums[P::kSize];
  own.total(sums);
  store_block_sums(sweep, sums, launch.workspace);
}

struct WriteMoments {
  __device__ static void write(const Launch& launch, unsigned c, double2 total) {
    const bool raw = launch.op.moments() == core::Moments::kRaw;
    const double mean = total.x / static_cast<double>(launch.op.shape.rows());
    launch.args.as<float>(Port::kMoment1)[c] = static_cast<float>(raw ? total.x : mean);
    launch.args.as<float>(Port::kMoment2)[c] =
        static_cast<float>(raw ? total.y : core::relu(total.y - total.x * mean));
  }
};

struct Finalize {
  core::Op op;
  core::Args args;

  __host__ __device__ std::int64_t count() const { return op.shape.c; }

  __device__ void apply(std::int64_t c) const {
    float& running_mean = args.as<float>(Port::kRunningMean)[c];
    float& running_var = args.as<float>(Port::kRunningVar)[c];
    const float gamma = args.as<float>(Port::kGamma)[c], beta = args.as<float>(Port::kBeta)[c];
    double mean = running_mean, variance = running_var;
    if (op.mode == Mode::kTrain) {
      const auto rows = static_cast<double>(op.shape.rows());
      mean = args.as<float>(Port::kMoment1)[c];
      variance = args.as<float>(Port::kMoment2)[c] / rows;
      if (op.moments() == core::Moments::kRaw) {
        mean /= rows;
        variance = core::relu(variance - mean * mean);
      }
      const double shift = op.prologue.shifted ? args.as<float>(Port::kShift)[c] : 0;
      running_mean = static_cast<float>((1 - op.momentum) * running_mean + op.momentum * (mean + shift));
      running_var =
          static_cast<float>((1 - op.momentum) * running_var + op.momentum * variance * rows / (rows - 1));
    }
    const auto saved_mean = static_cast<float>(mean), invstd = static_cast<float>(rsqrt(variance + op.eps));
    if (op.mode != Mode::kEval) {
      args.as<float>(Port::kMean)[c] = saved_mean;
      args.as<float>(Port::kInvStd)[c] = invstd;
    }
    const float scale = core::is_constant(op, variance) ? 0 * gamma : gamma * invstd;
    const float bias = fmaf(-saved_mean, scale, beta);
    core::store(args[Port::kScale], op.scale_dtype(), c, scale);
    core::store(args[Port::kBias], op.scale_dtype(), c, bias);
  }
};

}  // namespace

void finish_statistics(const Launch& launch, unsigned blocks) {
  Launch summed = launch;
  if (launch.op.is_convolution()) summed.op.shape = launch.op.shape.output();
  finish_sums<WriteMoments>(summed, blocks);
}

void launch_statistics(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    finish_statistics(launch, launch_sweep(statistics_kernel<P>, P::kSize, Direction::kReverse, launch));
  });
}

void launch_finalize(const Launch& launch) { start_each(launch, Finalize{launch.op, launch.args}); }

}  // namespace twinfuse::native
