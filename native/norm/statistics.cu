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
  struct Given {
    float *moment1, *moment2;
    unsigned rows;
    bool raw;
    Finalizer finalizer;
  };

  __device__ MomentFinisher(const Given& given, unsigned channel)
      : given_(given), channel_(channel), own_(given.finalizer.load(channel)) {}

  __device__ void write(double2 total) const {
    const float2 moments = given_.raw ? float2{static_cast<float>(total.x), static_cast<float>(total.y)}
                                      : centred_moments(total, given_.rows);
    given_.moment1[channel_] = moments.x;
    given_.moment2[channel_] = moments.y;
    if (!given_.finalizer.is_idle())
      given_.finalizer.store(channel_, given_.finalizer.compute(own_, moments));
  }

 private:
  const Given& given_;
  unsigned channel_;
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
  const core::Op& op = launch.op;
  const core::Geometry summed = op.is_convolution() ? op.shape.output() : op.shape;
  finish_sums<MomentFinisher>(
      launch, summed.c, blocks,
      MomentFinisher::Given{launch.args.as<float>(Port::kMoment1), launch.args.as<float>(Port::kMoment2),
                            static_cast<unsigned>(summed.rows()), op.moments() == core::Moments::kRaw,
                            Finalizer(launch.finalize)});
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
