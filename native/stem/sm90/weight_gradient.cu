// dy is the left factor. One product takes two lines of the tile, for two neighbouring columns of the filter.
#include "native/stem/sm90/gradient_tiles.cuh"

namespace twinfuse::native::hopper_stem {
namespace {

// Tensor cores truncate as they add, so their sums go to memory after this many tiles.
constexpr int kTilesInChain = 32;

template <int kSide, class Tiles>
struct Shared {
  alignas(1024) std::byte dy[Tiles::kStages][Tiles::kStageBytes];
  typename Patch<kSide>::Rows patches[2];
  Pipeline::Barriers pipeline;
};

// To this part's gradient in the workspace.
template <int kSide, bool kAdds>
__device__ __forceinline__ void save(const Launch& launch, const float (&sums)[2 * kSide * (kSide + 1)]) {
  const core::Geometry& g = launch.op.shape;
  const auto channels = static_cast<int>(g.c), filters = static_cast<int>(g.k);
  const int k = blockIdx.y * kPanel + own_channel(), s = threadIdx.x % 4 / 2, c = threadIdx.x % 2 * 2;
  const int row = g.s * channels, filter = g.r * row;
  float* const first =
      static_cast<float*>(launch.workspace) + (blockIdx.x * filters + k) * filter + s * channels + c;
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
#pragma unroll
    for (int j = 0; j < 2 * (kSide + 1); ++j) {
      const int more_k = j / 2 % 2 * 8, more_s = j / 4 * 2, more_c = j % 2;
      const bool exists = k + more_k < filters && r < g.r && s + more_s < g.s && c + more_c < channels;
      float* const total = first + (more_k * filter + r * row + more_s * channels + more_c);
      const float sum = sums[(j / 4 * kSide + r) * 4 + j % 4];
      // No other thread touches it, so the order is fixed. Unlike a load, a reduction is not waited for.
      if (kAdds) {
        asm volatile(
            "{\n.reg .pred exists;\nsetp.ne.b32 exists, %0, 0;\n@exists red.global.add.f32 [%1], %2;\n}" ::
                "r"(int{exists}),
            "l"(total), "f"(sum)
            : "memory");
      } else if (exists) {
        *total = sum;
      }
    }
  }
}

template <class T, int kSide, Source kSource>
__global__ void __launch_bounds__(kWarpgroup, resident_blocks(kSide, kSource))
    weight_gradient_kernel(const __grid_constant__ Stem stem) {
  constexpr int kPairs = (kSide + 1) / 2, kSlices = kLines / 2;
  using Factor = WgmmaDescriptor<Sum::kAcrossRows>;
  using Tiles = GradientTiles<T, kSource>;
  constexpr int kStages = Tiles::kStages;
  auto& shared = shared_memory<Shared<kSide, Tiles>>();
  const Tiles tiles(stem);
  Pipeline filling(address_of(shared.dy), Tiles::kStageBytes, kStages, shared.pipeline), reading = filling;
  // The tiles go backwards, since the last ones were written last, and are still in the L2 cache.
  const auto reversed = [&](int tile) { return tile < stem.tiles ? stem.tiles - 1 - tile : tile; };
  const auto copy_dy = [&](int tile) {
    if (threadIdx.x != 0 || tile >= stem.tiles) return;
    filling.fill_now(Tiles::kStageBytes, [&](Address to, Mbarrier done) {
      tiles.copy(to, done, corner_of(stem, reversed(tile)));
    });
  };
  if (threadIdx.x == 0) filling.init(1);
  proxy_fence();
  __syncthreads();
  for (int i = 0; i < kStages; ++i) copy_dy(blockIdx.x + i * stem.parts);
  Patch<kSide> patch(stem);
  patch.fetch(reversed(blockIdx.x));
#pragma unroll 1
  for (int tile = blockIdx.x; tile < stem.tiles;) {
    const bool add = tile != blockIdx.x;
    float sums[kPairs * 4 * kSide] = {};
#pragma unroll 1
    for (int link = 0; link < kTilesInChain && tile < stem.tiles; ++link, tile += stem.parts) {
      const Address stage = reading.acquire();
      reading.advance();
      Block dy[kSlices];
      const BoxCorner corner = corner_of(stem, reversed(tile));
      tiles.read(stage, corner, dy);
      patch.store(shared.patches[link % 2]);
      proxy_fence();
      __syncthreads();
      if (threadIdx.x == 0) tiles.write(stage, corner);
      copy_dy(tile + kStages * stem.parts);
      __syncwarp();
      patch.fetch(reversed(tile + stem.parts));
      const Factor::Pieces pixels{address_of(shared.patches[link % 2]), patch.next_line(),
                                  stem.pitch.value()};
      pin(dy);
      pin(sums);
      run_products<kSlices * kPairs>([&](int i) {
        const unsigned skipped = i / kPairs * 2 * patch.next_line() + i % kPairs * patch.next_taps();
        wgmma<T, 8 * kSide>(sums + i % kPairs * 4 * kSide, dy[i / kPairs], Factor(pixels, skipped), true);
      });
      await_products();
      pin(sums);
      pin(dy);
    }
    if (add) {
      save<kSide, true>(stem.launch, sums);
    } else {
      save<kSide, false>(stem.launch, sums);
    }
  }
}

template <class T, int kSide, Source kSource>
void launch_as(const Stem& stem) {
  start_large(stem.launch, weight_gradient_kernel<T, kSide, kSource>,
              {dim3(stem.parts, stem.slabs), kWarpgroup, sizeof(Shared<kSide, GradientTiles<T, kSource>>)},
              stem);
}

template <class T, int kSide>
void launch_with(const Stem& stem) {
  if (stem.source == Source::kStored) return launch_as<T, kSide, Source::kStored>(stem);
  (stem.source == Source::kNorm ? launch_as<T, kSide, Source::kNorm>
                                : launch_as<T, kSide, Source::kPooledNorm>)(stem);
}

template <class T>
void launch_typed(const Stem& stem) {
  (stem.side == kSmallSide ? launch_with<T, kSmallSide> : launch_with<T, kLargeSide>)(stem);
}

}  // namespace

void launch_weight_gradient(const Stem& stem) {
  (stem.launch.op.dtype == DType::kF16 ? launch_typed<__half> : launch_typed<__nv_bfloat16>)(stem);
}

}  // namespace twinfuse::native::hopper_stem
