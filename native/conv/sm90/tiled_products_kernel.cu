// One block an SM. A thread copies both factors' tiles into a pipeline, and two warpgroups take 64 rows of
// the result each.
#include "gpu/launch.cuh"
#include "native/conv/sm90/hopper.cuh"
#include "native/conv/sm90/tiled_products.hpp"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kPanelBytes = kPanel * kPanelRowBytes;
// Tensor cores truncate as they add, so their sums go into rounded ones after this many steps.
constexpr int kRun = 8;

template <int kColumns>
struct Shared {
  static constexpr int kStageBytes = (2 + kColumns / kPanel) * kPanelBytes,
                       kStages = kColumns == kPanel ? 8 : 6;
  alignas(1024) std::byte tiles[kStages * kStageBytes];
  std::uint32_t ones[8 * kPanelRowBytes / 4];  // As a factor, they give the column sums.
  Pipeline::Barriers pipeline;
};

struct Share {
  int first_row, first_column, part;
  int steps, warpgroups;
};

// Among all blocks' steps. They go backwards, since the last pixels were written last, and are still in the
// L2 cache.
__device__ unsigned number_of(const TiledProducts& products, const Share& share, int step) {
  return products.steps - 1 - share.part - step * products.parts;
}

template <int kColumns>
__device__ void produce(const TiledProducts& products, const Share& share, Pipeline pipeline) {
  for (int step = 0; step < share.steps; ++step) {
    unsigned image = number_of(products, share, step);
    const int pixel = products.image_steps.take_remainder(image) * kPanel;
    pipeline.fill((share.warpgroups + kColumns / kPanel) * kPanelBytes, [&](Address stage, Mbarrier done) {
      for (int i = 0; i < share.warpgroups; ++i)
        load(stage + i * kPanelBytes, products.dy, done, share.first_row + i * kPanel, pixel, image);
#pragma unroll
      for (int i = 0; i < kColumns / kPanel; ++i)
        load(stage + (2 + i) * kPanelBytes, products.x, done, share.first_column + i * kPanel, pixel, image);
    });
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void consume(const TiledProducts& products, const Share& share, Pipeline pipeline,
                                        Address ones, int own) {
  float run[kColumns / 2] = {}, total[kColumns / 2] = {}, run_sums[4] = {}, total_sums[2] = {};
  const auto* const factors = static_cast<const T*>(products.factors);
  const int length = factors != nullptr ? 1 : kRun;
  for (int done = 0; done < share.steps; done += length) {
    const T own_factor =
        factors != nullptr ? factors[products.image_steps.quotient(number_of(products, share, done))] : T(1);
    pin(run);
    pin(run_sums);
    pipeline.consume(
        min(length, share.steps - done),
        [&](Address stage, int step) {
#pragma unroll
          for (int slice = 0; slice < kPanel / 16; ++slice) {
            const WgmmaDescriptor<Sum::kAcrossRows> dy(stage + own * kPanelBytes, slice),
                x(stage + 2 * kPanelBytes, slice);
            wgmma<T>(run, dy, x, step > 0 || slice > 0);
            wgmma<T>(run_sums, dy, WgmmaDescriptor<Sum::kAlongRows>(ones, 0), step > 0 || slice > 0);
          }
        },
        [] {});
    pin(run);
    pin(run_sums);
    const auto factor = static_cast<float>(own_factor);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) total[i] = fmaf(run[i], factor, total[i]);
    total_sums[0] = fmaf(run_sums[0], factor, total_sums[0]);
    total_sums[1] = fmaf(run_sums[2], factor, total_sums[1]);
  }

  const std::size_t elements = std::size_t{1} * products.k * products.c;
  float* const matrix = products.partial + share.part * (elements + products.k);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = share.first_row + threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
    if (row >= products.k) continue;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const int column = share.first_column + 8 * j + threadIdx.x % 4 * 2;
      if (column < products.c)
        *reinterpret_cast<float2*>(matrix + row * products.c + column) = {total[4 * j + 2 * half],
                                                                          total[4 * j + 2 * half + 1]};
    }
    if (share.first_column == 0 && threadIdx.x % 4 == 0) matrix[elements + row] = total_sums[half];
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kConsumers + 32, 1)
    tiled_products_kernel(const __grid_constant__ TiledProducts products) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kColumns>*>(memory);
  const int tile = blockIdx.x % (products.row_tiles * products.column_tiles);
  Share share{tile / products.column_tiles * 2 * kPanel, tile % products.column_tiles * kColumns,
              static_cast<int>(blockIdx.x) / (products.row_tiles * products.column_tiles)};
  share.steps = (products.steps - share.part + products.parts - 1) / products.parts;
  share.warpgroups = share.first_row + kPanel < products.k ? 2 : 1;
  const Pipeline pipeline(address_of(shared.tiles), shared.kStageBytes, shared.kStages, shared.pipeline);
  if (threadIdx.x < kConsumers) shared.ones[threadIdx.x] = narrow<T>(1, 1);
  if (threadIdx.x == kConsumers) pipeline.init(share.warpgroups * kWarpgroup / 32);
  proxy_fence();
  __syncthreads();
  const int own = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0);
  if (own < share.warpgroups) {
    consume<T, kColumns>(products, share, pipeline, address_of(shared.ones), own);
  } else if (threadIdx.x == kConsumers) {
    produce<kColumns>(products, share, pipeline);
  }
}

template <class T, int kColumns>
void launch_as(const TiledProducts& products, Stream stream) {
  constexpr int kBytes = sizeof(Shared<kColumns>);
  const auto kernel = tiled_products_kernel<T, kColumns>;
  gpu::allow_shared_memory(kernel, kBytes);
  gpu::launch_kernel(kernel,
                     {products.parts * products.row_tiles * products.column_tiles, kConsumers + 32, kBytes},
                     "The tiled products kernel", stream, products);
}

}  // namespace

void launch_tiled_products(const TiledProducts& products, DType dtype, Stream stream) {
  const bool narrow = products.tile_columns == kPanel;
  if (dtype == DType::kF16)
    return (narrow ? launch_as<__half, kPanel> : launch_as<__half, 2 * kPanel>)(products, stream);
  (narrow ? launch_as<__nv_bfloat16, kPanel> : launch_as<__nv_bfloat16, 2 * kPanel>)(products, stream);
}

}  // namespace twinfuse::native
