// One block an SM. A thread copies both factors' tiles into a pipeline, and two warpgroups take 64 rows of
// the result each. A third applies the prologue.
#include "native/common/stages.cuh"
#include "native/conv/sm90/pipeline.cuh"
#include "native/conv/sm90/tiled_products.hpp"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kCopier = 3 * kWarpgroup, kThreads = 4 * kWarpgroup;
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
  bool diagonal;  // Of a Gram matrix: the panels of x serve as both factors.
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
    const int left = share.diagonal ? 0 : share.warpgroups;
    pipeline.fill((left + kColumns / kPanel) * kPanelBytes, [&](Address stage, Mbarrier done) {
      for (int i = 0; i < left; ++i)
        load(stage + i * kPanelBytes, products.dy, done, share.first_row + i * kPanel, pixel, image);
#pragma unroll
      for (int i = 0; i < kColumns / kPanel; ++i)
        load(stage + (2 + i) * kPanelBytes, products.x, done, share.first_column + i * kPanel, pixel, image);
    });
  }
}

// A thread keeps to one Pack of one panel. The blocks on the diagonal also write a tail's results.
template <class T, int kColumns>
__device__ __forceinline__ void apply_prologue(const TiledProducts& products, const Share& share,
                                               Pipeline pipeline) {
  using P = Pack<T, kVector>;
  using Wide = Pack<float, kVector>;
  constexpr int kBatch = 4;
  const core::Op& op = products.prologue.op;
  const core::Args& args = products.prologue.args;
  const bool both = products.gram && !share.diagonal, tail = op.epilogue.pivoted;
  const int panels = both ? 4 : kColumns / kPanel, lane = threadIdx.x % kWarpgroup / 8;
  const int panel = lane % panels + (both ? 0 : 2), slot = lane / panels, slots = kWarpgroup / 8 / panels;
  const int packs = products.c / kVector, rows = static_cast<int>(op.shape.rows());
  const int pack =
      ((panel < 2 ? share.first_row : share.first_column) + panel % 2 * kPanel) / kVector + threadIdx.x % 8;
  const auto constants = [&](Port port) { return Wide::load(args[port], min(pack, packs - 1)); };
  const Wide scale = constants(Port::kScale), bias = constants(Port::kBias);
  Wide pivot = {};
  if (tail) {
    const Wide beta = constants(Port::kBeta);
    pivot = Wide::of([&](int i) { return static_cast<float>(static_cast<T>(core::relu(beta[i]))); });
    if (share.diagonal && share.part == 0 && slot == 0 && pack < packs) pivot.store(args[Port::kPivot], pack);
  }
  for (int step = 0; step < share.steps; ++step) {
    const int first = number_of(products, share, step) * kPanel;
    pipeline.change([&](Address stage) {
#pragma unroll 1
      for (int row = slot; row < kPanel && pack < packs; row += kBatch * slots) {
        const auto own = [&](int i) {
          return pointer_to<P>(stage + panel * kPanelBytes + swizzled(row + i * slots, threadIdx.x % 8));
        };
        float values[kBatch * kVector];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const P x = P::load(own(i), 0);
#pragma unroll
          for (int j = 0; j < kVector; ++j) values[i * kVector + j] = fmaf(x[j], scale[j], bias[j]);
        }
        activate_all(tail ? op.epilogue.activation : op.prologue.activation, values);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int at = first + row + i * slots;
          const P y = P::of([&](int j) { return values[i * kVector + j] - pivot[j]; });
          if (at < rows) y.store(own(i), 0);
          if (at < rows && tail && share.diagonal) y.store(args[Port::kY], at * packs + pack);
        }
      }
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
            const WgmmaDescriptor<Sum::kAcrossRows> dy(stage + (share.diagonal ? 2 + own : own) * kPanelBytes,
                                                       slice),
                x(stage + 2 * kPanelBytes, slice);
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
  auto& shared = shared_memory<Shared<kColumns>>();
  const int tile = blockIdx.x % (products.row_tiles * products.column_tiles);
  Share share{tile / products.column_tiles * 2 * kPanel, tile % products.column_tiles * kColumns,
              static_cast<int>(blockIdx.x) / (products.row_tiles * products.column_tiles)};
  share.steps = (products.steps - share.part + products.parts - 1) / products.parts;
  share.warpgroups = share.first_row + kPanel < products.k ? 2 : 1;
  share.diagonal = products.gram && share.first_row == share.first_column;
  const bool has_prologue = products.prologue.args[Port::kScale] != nullptr;
  const Pipeline pipeline(address_of(shared.tiles), shared.kStageBytes, shared.kStages, shared.pipeline,
                          has_prologue);
  if (threadIdx.x < kConsumers) shared.ones[threadIdx.x] = narrow<T>(1, 1);
  if (threadIdx.x == kConsumers) pipeline.init(share.warpgroups * kWarpgroup / 32, kWarpgroup / 32);
  proxy_fence();
  __syncthreads();
  const int own = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x < kConsumers) {
    raise_registers<184>();
    if (own < share.warpgroups) consume<T, kColumns>(products, share, pipeline, address_of(shared.ones), own);
  } else if (threadIdx.x < kCopier) {
    lower_registers<112>();
    if (has_prologue) apply_prologue<T, kColumns>(products, share, pipeline);
  } else {
    lower_registers<32>();
    if (threadIdx.x == kCopier) produce<kColumns>(products, share, pipeline);
  }
}

template <class T, int kColumns>
void launch_as(const TiledProducts& products) {
  start_large(
      products.prologue, tiled_products_kernel<T, kColumns>,
      {products.parts * products.row_tiles * products.column_tiles, kThreads, sizeof(Shared<kColumns>)},
      products);
}

}  // namespace

void launch_tiled_products(const TiledProducts& products) {
  const bool narrow = products.tile_columns == kPanel;
  if (products.prologue.op.dtype == DType::kF16)
    return (narrow ? launch_as<__half, kPanel> : launch_as<__half, 2 * kPanel>)(products);
  (narrow ? launch_as<__nv_bfloat16, kPanel> : launch_as<__nv_bfloat16, 2 * kPanel>)(products);
}

}  // namespace twinfuse::native
