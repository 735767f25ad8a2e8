// One block an SM. A thread copies both factors' tiles into a pipeline, and two warpgroups take 64 rows of
// the result each. Seven more warps run the prologue and the attached ops.
#include "native/conv/sm90/panel_rows.cuh"
#include "native/conv/sm90/pipeline.cuh"
#include "native/conv/sm90/tiled_products.hpp"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kChangers = 7 * 32, kCopier = kConsumers + kChangers,
              kThreads = kCopier + 32;
// Tensor cores truncate as they add, so their sums go into rounded ones after this many steps.
constexpr int kRun = 8;

struct Shared {
  alignas(1024) std::byte tiles[TiledProducts::kMemory];
  std::uint32_t ones[8 * kPanelRowBytes / 4];  // As a factor, they give the column sums.
  Pipeline::Barriers pipeline;
};

struct Share {
  int first_row, first_column, part;
  int steps, warpgroups;
  bool diagonal;  // Of a Gram matrix: the panels of x serve as both factors.
};

// Among all blocks' steps. They go backwards, since the last pixels were written last, and are still in the
// L2 cache.
__device__ unsigned number_of(const TiledProducts& products, const Share& share, int step) {
  return products.steps - 1 - share.part - step * products.parts;
}

template <int kColumns>
__device__ void copy_tiles(const TiledProducts& products, const Share& share, Pipeline pipeline) {
  const int left = share.diagonal ? 0 : share.warpgroups, norm = products.norm.exists() ? left : 0;
  for (int step = 0; step < share.steps; ++step) {
    unsigned image = number_of(products, share, step);
    const int pixel = products.image_steps.take_remainder(image) * kPanel;
    pipeline.fill((left + norm + kColumns / kPanel) * kPanelBytes, [&](Address stage, Mbarrier done) {
      const auto copy = [&](int at, const CUtensorMap& map, int first_channel, int panels) {
        for (int i = 0; i < panels; ++i)
          load(stage + at + i * kPanelBytes, map, done, first_channel + i * kPanel, pixel, image);
      };
      copy(0, products.dy, share.first_row, left);
      copy(products.norm_x_at, products.norm_x, share.first_row, norm);
      copy(products.x_at, products.x, share.first_column, kColumns / kPanel);
    });
  }
}

// Where a changed factor goes too. The blocks that have the same panels of it may take turns to write them.
struct Output {
  void* tensor = nullptr;
  int writer = 0, writers = 1;
};

template <class T, class Change>
__device__ __forceinline__ void change_steps(const TiledProducts& products, const Share& share,
                                             Pipeline pipeline, const PanelRows<T>& own, const Change& change,
                                             int at, Output output) {
#pragma unroll 1
  for (int step = 0, writer = 0; step < share.steps; ++step) {
    unsigned image = number_of(products, share, step);
    const int pixel = products.image_steps.take_remainder(image) * kPanel;
    pipeline.change([&](Address stage) {
      own.apply(change, stage + at, stage + products.norm_x_at,
                {static_cast<int>(image) * products.pixels + pixel, min(products.pixels - pixel, kPanel)},
                writer == output.writer ? output.tensor : nullptr);
    });
    if (++writer == output.writers) writer = 0;
  }
}

// Where both factors change, each has warps of its own.
template <class T, int kColumns>
__device__ __forceinline__ void change_tiles(const TiledProducts& products, const Share& share,
                                             Pipeline pipeline) {
  using P = Pack<T, kVector>;
  const bool changes_dy = products.norm.exists() || (products.gram && !share.diagonal),
             changes_x = products.tail.exists() || products.launch.op.prologue.affine;
  const int thread = threadIdx.x - kConsumers, for_dy = !changes_dy ? 0 : changes_x ? kWarpgroup : kChangers;
  const bool takes_dy = thread < for_dy;
  const PanelRows<T> own = takes_dy
                               ? PanelRows<T>(thread, for_dy, share.warpgroups, share.first_row, products.k)
                               : PanelRows<T>(thread - for_dy, kChangers - for_dy, kColumns / kPanel,
                                              share.first_column, products.c);
  const auto change = [&](const auto& how, Output output) {
    change_steps(products, share, pipeline, own, how, takes_dy ? 0 : products.x_at, output);
  };
  if (products.tail.exists()) {
    const bool writes = products.gram ? share.diagonal : share.first_row == 0;
    change(PivotedTail<P>(products.tail, own.pack(), writes && share.part == 0 && own.is_first()),
           {writes ? products.tail.result : nullptr});
  } else if (takes_dy) {
    change(BnApply<P>(products.norm, own.pack()),
           {products.norm.result, share.first_column / kColumns, products.column_tiles});
  } else {
    change(Normalize<P>(products.launch, own.pack()), {});
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void consume(const TiledProducts& products, const Share& share, Pipeline pipeline,
                                        Address ones, int own) {
  float run[kColumns / 2] = {}, total[kColumns / 2] = {}, run_sums[4] = {}, total_sums[2] = {};
  const auto* const factors = static_cast<const T*>(products.factors);
  const int left_at = (share.diagonal ? products.x_at : 0) + own * kPanelBytes;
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
            const WgmmaDescriptor<Sum::kAcrossRows> dy(stage + left_at, slice),
                x(stage + products.x_at, slice);
            wgmma<T, kColumns>(run, dy, x, step > 0 || slice > 0);
            wgmma<T, 8>(run_sums, dy, WgmmaDescriptor<Sum::kAlongRows>(ones, 0), step > 0 || slice > 0);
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
__global__ void __launch_bounds__(kThreads, 1)
    tiled_products_kernel(const __grid_constant__ TiledProducts products) {
  auto& shared = shared_memory<Shared>();
  const int tile = blockIdx.x % (products.row_tiles * products.column_tiles);
  Share share{tile / products.column_tiles * 2 * kPanel, tile % products.column_tiles * kColumns,
              static_cast<int>(blockIdx.x) / (products.row_tiles * products.column_tiles)};
  share.steps = (products.steps - share.part + products.parts - 1) / products.parts;
  share.warpgroups = share.first_row + kPanel < products.k ? 2 : 1;
  share.diagonal = products.gram && share.first_row == share.first_column;
  const bool changes = products.launch.op.prologue.affine || products.norm.exists() || products.tail.exists();
  const Pipeline pipeline(address_of(shared.tiles), products.stage_bytes, products.stages, shared.pipeline,
                          changes);
  if (threadIdx.x < kConsumers) shared.ones[threadIdx.x] = narrow<T>(1, 1);
  if (threadIdx.x == kConsumers) pipeline.init(share.warpgroups * kWarpgroup / 32, kChangers / 32);
  proxy_fence();
  __syncthreads();
  const int own = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x < kConsumers) {
    raise_registers<184>();
    if (own < share.warpgroups) consume<T, kColumns>(products, share, pipeline, address_of(shared.ones), own);
  } else {
    lower_registers<72>();
    if (threadIdx.x == kCopier) {
      copy_tiles<kColumns>(products, share, pipeline);
    } else if (threadIdx.x < kCopier && changes) {
      change_tiles<T, kColumns>(products, share, pipeline);
    }
  }
}

template <class T, int kColumns>
void launch_as(const TiledProducts& products) {
  start_large(products.launch, tiled_products_kernel<T, kColumns>,
              {products.parts * products.row_tiles * products.column_tiles, kThreads, sizeof(Shared)},
              products);
}

}  // namespace

void launch_tiled_products(const TiledProducts& products) {
  const bool narrow = products.tile_columns == kPanel;
  if (products.launch.op.dtype == DType::kF16)
    return (narrow ? launch_as<__half, kPanel> : launch_as<__half, 2 * kPanel>)(products);
  (narrow ? launch_as<__nv_bfloat16, kPanel> : launch_as<__nv_bfloat16, 2 * kPanel>)(products);
}

}  // namespace twinfuse::native
