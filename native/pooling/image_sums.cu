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
        length(sweep.slots * kTermsPerThread),
        per_image((pixels + length - 1) / length) {}

  Sweep sweep;
  unsigned images, pixels, length, per_image;
};

template <class P>
struct Terms {
  P x, dy;
};

// Of x, or with `kProduct` of dy * x. With a companion it also writes dx = dy * factor.
template <class P, bool kProduct>
__global__ void __launch_bounds__(gpu::kThreads) chunk_kernel(Chunks chunks, Launch launch) {
  const Sweep& sweep = chunks.sweep;
  const core::Args& args = launch.args;
  const core::Slices& slices = launch.op.slices;
  float sums[P::kSize] = {}, unused[P::kSize] = {};
  if (sweep.has_pack()) {
    using Wide = Pack<float, P::kSize>;
    const bool affine = launch.op.prologue.affine;
    const Wide scale = affine ? Wide::load(args[Port::kScale], sweep.pack()) : Wide{};
    const Wide bias = affine ? Wide::load(args[Port::kBias], sweep.pack()) : Wide{};
    const Factors<P> factors(sweep, launch);
    const unsigned image = blockIdx.x / chunks.per_image * chunks.pixels,
                   first = image + blockIdx.x % chunks.per_image * chunks.length;
    // All of a chunk's rows have the same factors.
    const auto factor =
        kProduct && args[Port::kDx] != nullptr ? factors.load(first) : typename Factors<P>::Loaded{};
    in_flight<4>(
        first + sweep.slot(), sweep.slots, min(first + chunks.length, image + chunks.pixels),
        [&](unsigned row) {
          return Terms<P>{P::load(args[Port::kX], sweep.at<P>(row, slices.x)),
                          kProduct ? P::load(args[Port::kDy], sweep.at<P>(row, slices.dy)) : P{}};
        },
        [&](const Terms<P>& in, unsigned row) {
          const P x = affine ? normalized(in.x, scale, bias, launch.op.prologue.activation) : in.x;
          float dy[P::kSize];
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) {
            dy[i] = kProduct ? in.dy[i] : 1;
            sums[i] = fmaf(dy[i], x[i], sums[i]);
          }
          if (!kProduct || args[Port::kDx] == nullptr) return;
          factors.multiply(factor, dy);
          P::of(dy).store(args[Port::kDx], sweep.at<P>(row, slices.dx));
        });
  }
  store_block_sums(sweep, sums, unused, launch.workspace);
}

// A warp for each value of the result, or one thread if it has few parts.
struct AddChunks {
  Chunks chunks;
  const double2* parts;
  void* result;
  DType dtype;
  unsigned channels, together;  // How many there are, and how many of them go into one value.
  double share;
  bool relative;

  __host__ __device__ unsigned team() const { return chunks.per_image * together > 16 ? 32 : 1; }
  __host__ __device__ std::int64_t count() const {
    return std::int64_t{team()} * chunks.images * (channels / together);
  }

  __device__ void apply(std::int64_t item) const {
    const unsigned index = static_cast<unsigned>(team() > 1 ? item / 32 : item), lane = item & (team() - 1),
                   values = channels / together;
    const double2 *const first = parts + index % values, *const own = first + std::size_t{index / values} *
                                                                                  chunks.per_image * channels;
    double total = 0;
    for (unsigned i = lane; i < chunks.per_image * together; i += team()) {
      const unsigned at = i / together * channels + i % together;
      total += relative ? first[at].x - own[at].x : own[at].x;
    }
    total = warp_sum(total, 1, static_cast<int>(team()));
    if (lane == 0) core::store(result, dtype, index, total * share);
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
  const dim3 grid(chunks.images * chunks.per_image, chunks.sweep.blocks_across());
  const bool pools = op.kind == core::OpKind::kAvgPool;
  with_pack(op, [&](auto pack) {
    using P = decltype(pack);
    start(launch, pools ? chunk_kernel<P, false> : chunk_kernel<P, true>, grid, chunks, launch);
  });
  const Port result = pools ? Port::kY : Port::kDFactor;
  const auto channels = static_cast<unsigned>(op.shape.c);
  start_each(launch, AddChunks{chunks, static_cast<const double2*>(launch.workspace), launch.args[result],
                               core::port_dtype(op, result), channels,
                               op.factor() == core::Factor::kImage ? channels : 1,
                               pools ? 1.0 / chunks.pixels : 1, op.epilogue.relative});
}

}  // namespace twinfuse::native
