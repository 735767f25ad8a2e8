// kPlaneSums and kExcitedSums.
#include "native/common/coefficients.cuh"
#include "native/common/norm_input.cuh"
#include "native/common/stages.cuh"
#include "native/common/warp_sums.cuh"

namespace twinfuse::native {
namespace {

constexpr int kPlaneThreads = 128, kPlaneBlocks = 4;  // A block, and those that a multiprocessor holds.
constexpr int kParts = core::kPlaneSumCount + 1;      // The last is dfactor's.

// Each thread has one Pack of one image, at every `slots`th pixel. If they can, all are resident at once.
struct Planes {
  Planes(const core::Geometry& g, int multiprocessors)
      : images(g.n), pixels(g.h * g.w), packs(g.c / kVector) {
    constexpr std::int64_t kFewestTerms = 8, kMostTerms = 256, kMostSlots = 128;
    const std::int64_t room =
        multiprocessors * kPlaneBlocks * kPlaneThreads / std::max<std::int64_t>(g.n * g.c / kVector, 1);
    slots = Divisor(std::max<std::int64_t>(std::min({room, g.h * g.w / kFewestTerms, kMostSlots}),
                                           ceil_div(pixels, kMostTerms)));
  }

  __host__ __device__ unsigned threads() const { return images * slots.value() * packs.value(); }

  unsigned images, pixels;
  Divisor packs, slots;
};

template <class P>
struct Pixel {
  P x, dy;
};

// The workspace becomes [images, slots, kParts, channels].
template <class P>
__global__ void __launch_bounds__(kPlaneThreads, kPlaneBlocks) plane_kernel(Planes planes, Launch launch) {
  using Wide = Pack<float, P::kSize>;
  unsigned image = blockIdx.x * kPlaneThreads + threadIdx.x;
  if (image >= planes.threads()) return;
  const unsigned packs = planes.packs.value(), pack = planes.packs.take_remainder(image), share = image,
                 slot = planes.slots.take_remainder(image);
  const core::Args& args = launch.args;
  const NormInput<P::kSize> norm([&](Port port) { return Wide::load(args[port], pack); });
  const auto leak = static_cast<float>(launch.op.epilogue.activation.leak);
  float sums[kParts][P::kSize] = {};
  with_activation(launch.op.epilogue.activation.function, [&](auto function) {
    constexpr Activation kFunction = decltype(function)::value;
    in_flight_masked<4>(
        image * planes.pixels + slot, planes.slots.value(), (image + 1) * planes.pixels,
        [&](unsigned row) {
          return Pixel<P>{P::load(args[Port::kX], row * packs + pack),
                          P::load(args[Port::kDy], row * packs + pack)};
        },
        [&](const Pixel<P>& in, unsigned /*row*/) {
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) {
            const float centred = norm.centred(in.x[i], i), u = norm.normalized(in.x[i], i);
            const bool inside = core::kinks_of(kFunction, 0).inside(u);
            const auto [value, derivative] = core::activate(kFunction, leak, u, inside);
            const float gated = core::chain(in.dy[i], derivative, inside);
            sums[0][i] += gated;
            sums[1][i] = fmaf(gated, centred, sums[1][i]);
            sums[2][i] += derivative;
            sums[3][i] = fmaf(derivative, centred, sums[3][i]);
            sums[4][i] = fmaf(in.dy[i], value, sums[4][i]);
          }
        });
  });
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    Wide::of(sums[part]).store(launch.workspace, (share * kParts + part) * packs + pack);
}

struct AddSlots {
  const float* parts;
  float* products;
  void* dfactor;
  DType dtype;
  unsigned images, slots;
  Divisor channels;

  __host__ __device__ std::int64_t count() const { return std::int64_t{images} * kParts * channels.value(); }

  __device__ void apply(std::int64_t item) const {
    auto plane = static_cast<unsigned>(item);
    const unsigned width = channels.value(), c = channels.take_remainder(plane), image = plane / kParts,
                   part = plane % kParts;
    const float* const own = parts + (std::size_t{image} * slots * kParts + part) * width + c;
    double total = 0;
#pragma unroll 8
    for (unsigned slot = 0; slot < slots; ++slot) total += own[slot * kParts * width];
    if (part == core::kPlaneSumCount) return core::store(dfactor, dtype, image * width + c, total);
    products[(image * core::kPlaneSumCount + part) * width + c] = static_cast<float>(total);
  }
};

// A block has kVector channels.
template <class T>
__global__ void __launch_bounds__(gpu::kThreads) excited_sums_kernel(Launch launch) {
  __shared__ double2 warps[gpu::kThreads / 32][kVector];
  const core::Geometry& g = launch.op.shape;
  const auto width = static_cast<unsigned>(g.c);
  const unsigned lane = threadIdx.x % kVector, c = blockIdx.x * kVector + lane;
  const GradientFinisher finisher(launch, c);
  const float per_pixel = 1 / static_cast<float>(g.h * g.w);
  double2 total{};
#pragma unroll 8
  for (unsigned n = threadIdx.x / kVector; n < g.n; n += gpu::kThreads / kVector) {
    const float* const own = launch.args.as<float>(Port::kProducts) + n * core::kPlaneSumCount * width + c;
    const float factor = static_cast<float>(launch.args.as<T>(Port::kFactor)[n * width + c]),
                share = static_cast<float>(launch.args.as<T>(Port::kZ)[n * width + c]) * per_pixel;
    total.x += fmaf(factor, own[0], share * own[2 * width]);
    total.y += fmaf(factor, own[width], share * own[3 * width]);
  }
  total = warp_sum(total, kVector);
  if (threadIdx.x % 32 < kVector) warps[threadIdx.x / 32][lane] = total;
  __syncthreads();
  if (threadIdx.x >= kVector) return;
  for (int warp = 1; warp < gpu::kThreads / 32; ++warp) total += warps[warp][lane];
  finisher.write(total);
}

}  // namespace

std::size_t plane_sum_bytes(const core::Op& op, int multiprocessors) {
  return sizeof(float) * kParts * kVector * Planes(op.shape, multiprocessors).threads();
}

void launch_plane_sums(const Launch& launch) {
  const core::Op& op = launch.op;
  const Planes planes(op.shape, launch.hardware.multiprocessors);
  start(launch,
        op.dtype == DType::kF16 ? plane_kernel<Pack<__half, kVector>>
                                : plane_kernel<Pack<__nv_bfloat16, kVector>>,
        {ceil_div(planes.threads(), kPlaneThreads), kPlaneThreads}, planes, launch);
  start_each(launch, AddSlots{static_cast<const float*>(launch.workspace),
                              launch.args.as<float>(Port::kProducts), launch.args[Port::kDFactor], op.dtype,
                              planes.images, planes.slots.value(), Divisor(op.shape.c)});
}

void launch_excited_sums(const Launch& launch) {
  start(launch,
        launch.op.dtype == DType::kF16 ? excited_sums_kernel<__half> : excited_sums_kernel<__nv_bfloat16>,
        ceil_div(launch.op.shape.c, kVector), launch);
}

}  // namespace twinfuse::native
