// Batch statistics, and folding them into a scale and a bias.
#include "native/common/channel_sums.cuh"
#include "native/common/finalize.cuh"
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

class MomentFinisher {
 public:
  __device__ MomentFinisher(const Launch& launch, unsigned channel, const Finalizer& finalizer)
      : launch_(launch), channel_(channel), finalizer_(finalizer), own_(finalizer.load(channel)) {}

  __device__ void write(double2 total) const {
    const float2 moments = launch_.op.moments() == core::Moments::kRaw
                               ? float2{static_cast<float>(total.x), static_cast<float>(total.y)}
                               : centred_moments(total, launch_.op.shape.rows());
    launch_.args.as<float>(Port::kMoment1)[channel_] = moments.x;
    launch_.args.as<float>(Port::kMoment2)[channel_] = moments.y;
    finalizer_.store(channel_, finalizer_.compute(own_, moments));
  }

 private:
  const Launch& launch_;
  unsigned channel_;
  const Finalizer& finalizer_;
  Finalizer::Channel own_;
};

struct Finalize {
  Finalizer finalizer;
  std::int64_t channels;
  const float *moment1, *moment2, *shift;  // Each may be null.

  __host__ __device__ std::int64_t count() const { return channels; }

  __device__ void apply(std::int64_t c) const {
    const auto at = [&](const float* values) { return values == nullptr ? 0 : values[c]; };
    finalizer.store(c, finalizer.compute(finalizer.load(c), {at(moment1), at(moment2)}, at(shift)));
  }
};

}  // namespace

void finish_statistics(const Launch& launch, unsigned blocks) {
  Launch summed = launch;
  if (launch.op.is_convolution()) summed.op.shape = launch.op.shape.output();
  finish_sums<MomentFinisher>(summed, blocks, Finalizer(launch.finalize));
}

void launch_statistics(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    finish_statistics(launch, launch_sweep(statistics_kernel<P>, P::kSize, Direction::kReverse, launch));
  });
}

void launch_finalize(const Launch& launch) {
  const auto floats = [&](Port port) { return launch.args.as<float>(port); };
  start_each(launch, Finalize{Finalizer(&launch), launch.op.shape.c, floats(Port::kMoment1),
                              floats(Port::kMoment2), floats(Port::kShift)});
}

}  // namespace twinfuse::native
