// Forward convolutions and data gradients. The warps multiply a tile into shared memory, and then all threads
// take it from there through the epilogue.
#include "native/common/channel_sums.cuh"
#include "native/common/pivoted_sums.cuh"
#include "native/conv/halo/tiles.cuh"
#include "native/norm/gradient_readers.cuh"

namespace twinfuse::native::halo {
namespace {

// As the matrix instruction takes it: [bundle, pair, Pack of the target, lane] of two words.
__device__ void load_filter(const Work& work) {
  const Layout& layout = work.layout;
  const bool backward = work.launch.op.kind == core::OpKind::kDataGrad;
  const auto* const weights = work.launch.args.as<std::uint16_t>(Port::kW);
  const int lane = threadIdx.x % 32, packs = layout.target.bundle_packs;
  for (int step = threadIdx.x / 32; step < bundles_of_block(layout) * layout.pairs; step += kWarps) {
    const int bundle = blockIdx.y * layout.slab_bundles + step / layout.pairs, pair = step % layout.pairs;
#pragma unroll 4
    for (int pack = 0; pack < packs; ++pack) {
      const unsigned target = (bundle * packs + pack) * kVector + lane / 4;
      const auto weight = [&](Chunk chunk, int i) -> unsigned {
        const unsigned source =
            (bundle * layout.source.bundle_packs + chunk.pack) * kVector + lane % 4 * 2 + i;
        const int index =
            filter_index(layout, backward ? target : source, backward ? source : target, chunk.tap);
        return index < 0 ? 0 : __ldg(weights + index);
      };
      const auto word = [&](Chunk chunk) { return weight(chunk, 0) | weight(chunk, 1) << 16; };
      reinterpret_cast<uint2*>(shared_packs() + layout.filter_at)[(step * packs + pack) * 32 + lane] = {
          word(layout.chunks[2 * pair]), word(layout.chunks[2 * pair + 1])};
    }
  }
}

template <class T, int kPacks>
__device__ __forceinline__ void multiply_job(const Layout& layout, const Job& job, int first_cell,
                                             const uint4* source, const std::uint16_t* places) {
  constexpr int kRows = kCellsAtOnce / 16;
  const int lane = threadIdx.x % 32, packs = layout.target.bundle_packs;
  const uint4* windows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    windows[i] = source + job.bundle * layout.source.bundle_packs + places[first_cell + 16 * i + lane % 16];
  const uint2* const filter = reinterpret_cast<const uint2*>(shared_packs() + layout.filter_at) +
                              (job.bundle * layout.pairs * packs + job.first_pack) * 32 + lane;
  float sums[kRows][kPacks][4] = {};
#pragma unroll 1
  for (int pair = layout.first_pair[job.down]; pair < layout.first_pair[job.down + 1]; ++pair) {
    const unsigned offset = layout.pair_offsets[pair] >> (lane & 16) & 0xffffU;
    uint2 weights[kPacks];
    uint4 values[kRows];
#pragma unroll
    for (int j = 0; j < kPacks; ++j) weights[j] = filter[(pair * packs + j) * 32];
#pragma unroll
    for (int i = 0; i < kRows; ++i) values[i] = load_four(windows[i] + offset);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kPacks; ++j) multiply_add<T>(sums[i][j], values[i], weights[j]);
    }
  }
  const Side& across = layout.target.across;
  uint4* const target = shared_packs() + layout.target_at + job.down * across.odd +
                        (first_cell + lane / 4) * across.pitch + job.bundle * packs + job.first_pack;
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
#pragma unroll
    for (int j = 0; j < kPacks; ++j) {
      const float* const pair = sums[i / 2][j] + i % 2 * 2;
      reinterpret_cast<unsigned*>(target + 8 * i * across.pitch + j)[lane % 4] = narrow<T>(pair[0], pair[1]);
    }
  }
}

template <class T, int kPacks = 4>
__device__ __forceinline__ void multiply(const Layout& layout, const uint4* source,
                                         const std::uint16_t* places) {
  if constexpr (kPacks > 1) {
    if (layout.job_packs < kPacks) return multiply<T, kPacks - 1>(layout, source, places);
  }
  const int jobs = bundles_of_block(layout) * layout.jobs_down.value() * layout.jobs_across.value();
  int job = __shfl_sync(~0U, threadIdx.x / 32, 0);
#pragma unroll 1
  for (int cell = 0; cell < layout.cells; cell += kCellsAtOnce, job -= jobs) {
#pragma unroll 1
    for (; job < jobs; job += kWarps) multiply_job<T, kPacks>(layout, Job(layout, job), cell, source, places);
  }
}

enum class Sums { kNone, kStatistics, kGradient };

template <class T, Sums kSums>
class Epilogue {
  using P = Pack<T, kVector>;

 public:
  __device__ explicit Epilogue(const Work& work) : work_(work), launch_(work.launch), target_(work.target) {}

  __device__ __forceinline__ void finish(const Tile& tile) {
    if (!target_.has_pack()) return;
    if constexpr (kSums == Sums::kGradient) {
      const RecomputingReader<P> reader(target_, launch_);
      store(tile, [&](const P& dx, const P& x, unsigned row) { return gradient_.add(reader, {dx, x}, row); });
    } else {
      store(tile, [&](const P& y, const P& /*x*/, unsigned /*row*/) {
        if constexpr (kSums == Sums::kStatistics) statistics_.add(y);
        return y;
      });
    }
  }

  // Every thread of the block must call it.
  __device__ __forceinline__ void store_sums() const {
    if constexpr (kSums == Sums::kNone) return;
    double2 sums[kVector];
    if constexpr (kSums == Sums::kStatistics) {
      statistics_.total(sums);
    } else {
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[i] = {gradient_.first[i], gradient_.second[i]};
    }
    __syncthreads();
    store_block_sums(target_, sums, shared_memory<BlockSums<kVector>>(), launch_.workspace);
  }

 private:
  struct Loaded {
    Tile::Pixel pixel;
    P other;  // x for the sums, or else what the result is added to.
  };

  template <class Last>
  __device__ __forceinline__ void store(const Tile& tile, const Last& last) {
    const bool adds = kSums == Sums::kNone && launch_.op.epilogue.accumulate;
    void* const result =
        launch_.op.kind == core::OpKind::kDataGrad ? launch_.args[Port::kDx] : launch_.args[Port::kY];
    const void* const other = adds ? result : launch_.args[Port::kX];
    const uint4* const products = shared_packs() + work_.layout.target_at + target_.lane();
    in_flight<4>(
        target_.slot(), target_.slots, work_.layout.target.pixels,
        [&](unsigned index) {
          const Tile::Pixel pixel = tile[index];
          return Loaded{pixel,
                        adds || kSums == Sums::kGradient ? P::load(other, target_.at<P>(pixel.row)) : P{}};
        },
        [&](const Loaded& in, unsigned /*index*/) {
          if (!in.pixel.exists) return;
          const P own = P::load(products, in.pixel.place);
          last(adds ? P::of([&](int i) { return own[i] + in.other[i]; }) : own, in.other, in.pixel.row)
              .store(result, target_.at<P>(in.pixel.row));
        });
  }

  const Work& work_;
  const Launch& launch_;
  const Sweep& target_;
  PivotedSums<P> statistics_;
  GradientSums<kVector> gradient_;
};

template <class T, Sums kSums>
__global__ void __launch_bounds__(gpu::kThreads, 2) convolution_kernel(const __grid_constant__ Work work) {
  const Layout& layout = work.layout;
  const Launch& launch = work.launch;
  const void* const source =
      launch.op.kind == core::OpKind::kDataGrad ? launch.args[Port::kDy] : launch.args[Port::kX];
  const auto stage = [&](int turn) {
    return shared_packs() + (turn & (layout.stages - 1)) * layout.source.size;
  };
  const auto start_load = [&](int tile, int turn) {
    if (tile < layout.tiles) Tile(layout, layout.source, tile).start_load(work.source, source, stage(turn));
  };
  start_load(blockIdx.x, 0);
  load_filter(work);
  const std::uint16_t* const places = list_places(layout);
  Epilogue<T, kSums> epilogue(work);
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < layout.tiles; tile += layout.parts, ++turn) {
    await_copies();
    if constexpr (kSums != Sums::kGradient)
      Tile(layout, layout.source, tile).apply_prologue<T>(work.source, launch, stage(turn));
    __syncthreads();
    if (layout.stages == 2) start_load(tile + layout.parts, turn + 1);
    multiply<T>(layout, stage(turn), places);
    __syncthreads();
    if (layout.stages == 1) start_load(tile + layout.parts, turn + 1);
    epilogue.finish(Tile(layout, layout.target, tile));
  }
  epilogue.store_sums();
}

template <class T>
auto kernel_for(const core::Op& op) {
  if (!op.convolves_and_sums()) return convolution_kernel<T, Sums::kNone>;
  return op.epilogue.bn_sums ? convolution_kernel<T, Sums::kGradient>
                             : convolution_kernel<T, Sums::kStatistics>;
}

}  // namespace

void launch_convolution(const Layout& layout, const Launch& launch) {
  const core::Op& op = launch.op;
  launch_halo(op.dtype == DType::kF16 ? kernel_for<__half>(op) : kernel_for<__nv_bfloat16>(op), layout,
              launch);
}

}  // namespace twinfuse::native::halo
