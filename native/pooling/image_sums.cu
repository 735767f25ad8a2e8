// Sums over the pixels of each image. Each block sums a chunk of one image, and a second kernel adds up the
// chunks.
#include "native/common/channel_sums.cuh"
#include "native/common/stages.cuh"

namespace twinfuse::native {
namespace {

constexpr unsigned kTermsPerThread = 32;

// For a factor that all images share, the batch is one image.
struct Chunks {
  explicit Chunks(const core::Op& op)
      : sweep(sweep_over(op.shape, is_vectorized(op) ? kVector : 1, Direction::kForward)),
        images(op.factor() == core::Factor::kChannel ? 1 : op.shape.n),
        pixels(sweep.rows / images),
        length(gpu::kThreads / sweep.lanes * kTermsPerThread),
        per_image((pixels + length - 1) / length) {}

  Sweep sweep;
  unsigned images, pixels, length, per_image;
};

// Of x, or of dy * x. With a companion it also writes dx = dy * factor.
template <class P>
__global__ void __launch_bounds__(gpu::kThreads) chunk_kernel(Chunks chunks, Launch launch) {
  const Sweep& sweep = chunks.sweep;
  const core::Args& args = launch.args;
  const core::Slices& slices = launch.op.slices;
  float sums[P::kSize] = {}, unused[P::kSize] = {};
  if (sweep.pack() < sweep.packs) {
    using Wide = Pack<float, P::kSize>;
    const bool affine = launch.op.prologue.affine;
    const Wide scale = affine ? Wide::load(args[Port::kScale], sweep.pack()) : Wide{};
    const Wide bias = affine ? Wide::load(args[Port::kBias], sweep.pack()) : Wide{};
    const Factors<P> factors(sweep, launch);
    const unsigned first = blockIdx.x % chunks.per_image * chunks.length,
                   end = min(first + chunks.length, chunks.pixels);
#pragma unroll 4
    for (unsigned pixel = first + threadIdx.x / sweep.lanes; pixel < end;
         pixel += gpu::kThreads / sweep.lanes) {
      const unsigned row = blockIdx.x / chunks.per_image * chunks.pixels + pixel;
      const auto place = [&](const core::Slice& slice) {
        return place_of<P>(slice, row, sweep.pack(), sweep.packs);
      };
      P x = P::load(args[Port::kX], place(slices.x));
      const P loaded = args[Port::kDy] != nullptr ? P::load(args[Port::kDy], place(slices.dy)) : P{};
      float dy[P::kSize];
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        if (affine) x.set(i, fmaf(x[i], scale[i], bias[i]));
        dy[i] = args[Port::kDy] != nullptr ? loaded[i] : 1;
        sums[i] = fmaf(dy[i], x[i], sums[i]);
      }
      if (args[Port::kDx] == nullptr) continue;
      factors.multiply(factors.load(place({})), dy);
      round_all<P>(dy).store(args[Port::kDx], place(slices.dx));
    }
  }
  store_block_sums(sweep, sums, unused, launch.workspace);
}

// One warp for each value of the result.
struct AddChunks {
  Chunks chunks;
  const double2* parts;
  void* result;
  DType dtype;
  unsigned channels, together;  // How many there are, and how many of them go into one value.
  double share;

  __host__ __device__ std::int64_t count() const {
    return std::int64_t{32} * chunks.images * (channels / together);
  }

  __device__ void apply(std::int64_t item) const {
    const auto index = static_cast<unsigned>(item / 32), values = channels / together;
    const double2* const own =
        parts + std::size_t{index / values} * chunks.per_image * channels + index % values;
    double total = 0;
    for (unsigned i = item % 32; i < chunks.per_image * together; i += 32)
      total += own[i / together * channels + i % together].x;
    for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(~0U, total, distance);
    if (item % 32 == 0) core::store(result, dtype, index, total * share);
  }
};

}  // namespace

std::size_t image_sum_bytes(const core::Op& op) {
  const Chunks chunks(op);
  return sizeof(double2) * chunks.images * chunks.per_image * op.shape.c;
}

void launch_image_sums(const Launch& launch) {
  const core::Op& op = launch.op;
  const Chunks chunks(op);
  const dim3 grid(chunks.images * chunks.per_image,
                  (chunks.sweep.packs + chunks.sweep.lanes - 1) / chunks.sweep.lanes);
  with_pack(op, [&](auto pack) {
    gpu::launch_kernel(chunk_kernel<decltype(pack)>, grid, "The kernel for an image's sums", launch.stream,
                       chunks, launch);
  });
  const bool pools = op.kind == core::OpKind::kAvgPool;
  const Port result = pools ? Port::kY : Port::kDFactor;
  const auto channels = static_cast<unsigned>(op.shape.c);
  gpu::for_each(
      AddChunks{chunks, static_cast<const double2*>(launch.workspace), launch.args[result],
                core::port_dtype(op, result), channels, op.factor() == core::Factor::kImage ? channels : 1,
                pools ? 1.0 / chunks.pixels : 1},
      "The kernel for an image's sums", launch.stream);
}

}  // namespace twinfuse::native
