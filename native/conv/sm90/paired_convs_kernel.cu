// Each of two warpgroups takes 64 pixels of a tile through both convolutions. It makes the wide tensor one
// panel at a time, and that goes on into the second product from its registers.
#include "native/common/producers.cuh"
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/column_tables.cuh"
#include "native/conv/sm90/paired_convs.hpp"
#include "native/conv/sm90/pipeline.cuh"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kRows = PairedConvs::kRows,
              kRowPanelBytes = PairedConvs::kRowPanelBytes;
constexpr int kTileDone = 1;  // A hardware barrier for each warpgroup.

// The constants of a pivoted tail, for two neighbouring channels. Zeros for those that do not exist.
struct TailTable {
  static constexpr int kChannels = PairedConvs::kMostInputPanels * kPanel;
  ColumnPair affine[kChannels / 2];
  float2 pivots[kChannels / 2];

  template <class T>
  __device__ void fill(const Producer& tail, int c) {
    const auto constant = [&](int i) { return c < tail.channels ? tail.constants[i][c] : 0; };
    (&affine[c / 2].scale.x)[c % 2] = constant(0);
    (&affine[c / 2].bias.x)[c % 2] = constant(1);
    const float pivot = (&pivots[c / 2].x)[c % 2] = pivot_of<T>(constant(2));
    if (tail.pivot != nullptr && blockIdx.x == 0 && c < tail.channels) tail.pivot[c] = pivot;
  }
};

struct Shared {
  alignas(1024) std::byte tiles[PairedConvs::kMemory];
  ColumnTables<PairedConvs::kMostWide> tables;
  TailTable tail;
  Pipeline::Barriers pipeline;
};

__device__ int next_filter_at(const PairedConvs& pair) {
  return kRowPanelBytes + pair.input_panels * kPanelBytes;
}

__device__ __forceinline__ void copy_tiles(const PairedConvs& pair, Pipeline pipeline) {
  for (int row = blockIdx.x * kRows; row < pair.rows; row += pair.blocks * kRows) {
    pipeline.fill(pair.input_panels * kRowPanelBytes, [&](Address stage, Mbarrier done) {
      for (int i = 0; i < pair.input_panels; ++i)
        load(stage + i * kRowPanelBytes, pair.x, done, i * kPanel, row);
    });
    for (int column = 0; column < pair.wide_panels * kPanel; column += kPanel) {
      pipeline.fill(next_filter_at(pair) + pair.next_columns * kPanelRowBytes,
                    [&](Address stage, Mbarrier done) {
                      load(stage, pair.z, done, column, row);
                      for (int i = 0; i < pair.input_panels; ++i)
                        load(stage + kRowPanelBytes + i * kPanelBytes, pair.filter, done, i * kPanel, column);
                      load(stage + next_filter_at(pair), pair.next_filter, done, column, 0);
                    });
    }
    pipeline.fill(0, [](Address /*stage*/, Mbarrier /*done*/) {});
  }
}

// Which of a thread's elements of a transposed Block lie before the tensor's end.
struct Inside {
  int pixels;  // From the block's first on.
  __device__ bool operator[](int i) const {
    return i / 4 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2 < pixels;
  }
};

template <class T, int kInputPanels, int kColumns>
class Consumer {
 public:
  __device__ Consumer(const PairedConvs& pair, const Shared& shared, const Pipeline& pipeline)
      : pair_(pair),
        tables_(shared.tables),
        tail_(shared.tail),
        pipeline_(pipeline),
        warp_(__shfl_sync(~0U, threadIdx.x / 32, 0)) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int row = blockIdx.x * kRows; row < pair_.rows; row += pair_.blocks * kRows) {
      const T* const all = pair_.first.args.as<T>(Port::kFactor);
      float factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        factors[i] = all != nullptr ? all[pair_.pixels.quotient(min(own_row(row, i), pair_.rows - 1))] : T(1);
      Block x[4 * kInputPanels];
      const Address input = pipeline_.acquire();
#pragma unroll
      for (int i = 0; i < 4 * kInputPanels; ++i) x[i].load(block_at(input, i));
      proxy_fence();
      leave_stage();
      if (pair_.tail.exists()) apply_tail(row, x);
      float next[kColumns / 2];
#pragma unroll 1
      for (int panel = 0; panel < pair_.wide_panels; ++panel) take_panel(row, panel, x, factors, next);
      store_next(row, next);
    }
#pragma unroll
    for (int i = 0; i < kColumns / kPanel; ++i) {
      statistics_[i].store(pair_.next.workspace, 2 * blockIdx.x + warp_ / 4,
                           {i * kPanel, static_cast<int>(pair_.next.op.shape.k)});
    }
  }

 private:
  // A thread has two.
  __device__ int own_row(int first, int i) const { return first + 16 * warp_ + 8 * i + threadIdx.x % 32 / 4; }

  // This warp's rows of the i-th 16 columns.
  __device__ Address block_at(Address panels, int i) const {
    return panels + i / 4 * kRowPanelBytes +
           swizzled(16 * warp_ + threadIdx.x % 16, i % 4 * 2 + threadIdx.x % 32 / 16);
  }

  // Rows beyond the last change too, but nothing takes their results.
  __device__ __forceinline__ void apply_tail(int first_row, Block (&x)[4 * kInputPanels]) const {
    const auto pair_of = [](int i) { return i / 2 * 4 + static_cast<int>(threadIdx.x % 4); };
#pragma unroll
    for (int i = 0; i < 16 * kInputPanels; ++i) {
      const auto [scale, bias] = tail_.affine[pair_of(i)];
      const float2 pivot = tail_.pivots[pair_of(i)], old = widen<T>(x[i / 4].pairs[i % 4]);
      x[i / 4].pairs[i % 4] =
          narrow<T>(pivoted(old.x, scale.x, bias.x, pivot.x), pivoted(old.y, scale.y, bias.y, pivot.y));
    }
    if (pair_.tail.result == nullptr) return;
    const int pairs = pair_.tail.channels / 2;
#pragma unroll
    for (int i = 0; i < 16 * kInputPanels; ++i) {
      const int row = own_row(first_row, i % 2);
      if (row < pair_.rows && pair_of(i) < pairs)
        static_cast<std::uint32_t*>(pair_.tail.result)[row * pairs + pair_of(i)] = x[i / 4].pairs[i % 4];
    }
  }

  __device__ void leave_stage() {
    if (threadIdx.x % 32 == 0) wait_for_stores();
    __syncwarp();
    pipeline_.release(pipeline_.advance());
  }

  __device__ __forceinline__ void take_panel(int row, int panel, Block (&x)[4 * kInputPanels],
                                             const float (&factors)[2], float (&next)[kColumns / 2]) {
    const Address stage = pipeline_.acquire();
    float sums[kPanel / 2];
    pin(sums);
    run_products<4 * kInputPanels>([&](int i) {
      wgmma<T, kPanel>(sums, x[i],
                       WgmmaDescriptor<Sum::kAlongRows>(stage + kRowPanelBytes + i / 4 * kPanelBytes, i % 4),
                       i > 0);
    });
    await_products();
    pin(sums);

    Block y[4];
    std::uint32_t bits[2][2] = {};  // Of each of the two rows.
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      y[block].load(block_at(stage, block));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * block + i / 2, column = panel * kPanel / 2 + 4 * j + threadIdx.x % 4;
        const ColumnPair own = tables_.main[column], other = tables_.other[column];
        const float2 z = widen<T>(y[block].pairs[i]);
        const float* const values = sums + 8 * block + 2 * i;
        const std::uint32_t stored = y[block].pairs[i] =
            narrow_relu<T>(fmaf(fmaf(values[0], own.scale.x, own.bias.x), factors[i % 2],
                                fmaf(z.x, other.scale.x, other.bias.x)),
                           fmaf(fmaf(values[1], own.scale.y, own.bias.y), factors[i % 2],
                                fmaf(z.y, other.scale.y, other.bias.y)));
        if ((stored & 0x7fffU) != 0) bits[i % 2][j / 4] |= 1U << j % 4 * 8;
        if ((stored & 0x7fff0000U) != 0) bits[i % 2][j / 4] |= 2U << j % 4 * 8;
      }
      y[block].store(block_at(stage, block));
    }
    proxy_fence();
    __syncwarp();
    if (threadIdx.x % 32 == 0) store(pair_.y, stage + warp_ * kBlockBytes, panel * kPanel, row + 16 * warp_);
    __syncwarp();
    store_mask(row, panel, bits);

    pin(y);
    pin(next);
    run_products<4>([&](int i) {
      wgmma<T, kColumns>(next, y[i], WgmmaDescriptor<Sum::kAlongRows>(stage + next_filter_at(pair_), i),
                         panel > 0 || i > 0);
    });
    await_products();
    pin(next);
    pin(y);
    leave_stage();
  }

  // Each of a row's four threads gathers one of the four words.
  __device__ __forceinline__ void store_mask(int first_row, int panel,
                                             const std::uint32_t (&bits)[2][2]) const {
    const int lane = threadIdx.x % 4, shift = 2 * lane, channels = static_cast<int>(pair_.first.op.shape.k);
    const std::uint32_t word = fold(fold(bits[0][0] << shift, bits[0][1] << shift, 1),
                                    fold(bits[1][0] << shift, bits[1][1] << shift, 1), 2);
    const int row = own_row(first_row, lane / 2), column = panel * kPanel + lane % 2 * 32;
    if (row < pair_.rows && column < channels)
      pair_.first.args.as<std::uint32_t>(Port::kMask)[(1U * row * channels + column) / 32] = word;
  }

  // The statistics are taken from the stored tile, turned over, so that a thread has few channels.
  __device__ __forceinline__ void store_next(int row, const float (&next)[kColumns / 2]) {
    const Address stage = pipeline_.acquire(), own = stage + warp_ / 4 * kPanelBytes;
    const int first = row + warp_ / 4 * kPanel, pixels = min(pair_.rows - first, kPanel);
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) Block::of<T>(next + 8 * i).store(block_at(stage, i));
    proxy_fence();
    barrier_sync(kTileDone + warp_ / 4, kWarpgroup);
#pragma unroll
    for (int panel = 0; panel < kColumns / kPanel && pixels > 0; ++panel) {
      if (threadIdx.x % kWarpgroup == 0)
        store(pair_.next_y, own + panel * kRowPanelBytes, panel * kPanel, first);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Block values;
        values.load_transposed(own_block(own + panel * kRowPanelBytes) + i * kBlockBytes);
        if (i == 0) statistics_[panel].begin_tile(values, Inside{pixels});
        statistics_[panel].add(values, Inside{pixels - 16 * i});
      }
      statistics_[panel].end_tile(pixels);
    }
    proxy_fence();
    leave_stage();
  }

  const PairedConvs& pair_;
  const ColumnTables<PairedConvs::kMostWide>& tables_;
  const TailTable& tail_;
  Pipeline pipeline_;
  int warp_;
  ChannelStatistics<T> statistics_[kColumns / kPanel];
};

template <class T, int kInputPanels, int kColumns>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    paired_convs_kernel(const __grid_constant__ PairedConvs pair) {
  Shared& shared = shared_memory<Shared>();
  const Pipeline pipeline(address_of(shared.tiles), pair.stage_bytes, pair.stages, shared.pipeline);
  if (threadIdx.x == kConsumers) {
    pipeline.init(kConsumers / 32);
    proxy_fence();
  }
  __syncthreads();
  if (threadIdx.x < kConsumers) {
    raise_registers<240>();
    for (int i = threadIdx.x; i < pair.wide_panels * kPanel; i += kConsumers)
      shared.tables.fill(pair.first, static_cast<int>(pair.first.op.shape.k), 0, i, true);
    if (threadIdx.x < TailTable::kChannels) shared.tail.fill<T>(pair.tail, threadIdx.x);
    barrier_sync(kTileDone + 2, kConsumers);
    Consumer<T, kInputPanels, kColumns>(pair, shared, pipeline).run();
  } else {
    lower_registers<24>();
    if (threadIdx.x == kConsumers) copy_tiles(pair, pipeline);
  }
}

template <class T, int kInputPanels>
auto kernel_with(const PairedConvs& pair) {
  if (pair.next_columns == kPanel) return paired_convs_kernel<T, kInputPanels, kPanel>;
  return pair.next_columns == 2 * kPanel ? paired_convs_kernel<T, kInputPanels, 2 * kPanel>
                                         : paired_convs_kernel<T, kInputPanels, 4 * kPanel>;
}

template <class T>
auto kernel_for(const PairedConvs& pair) {
  return pair.input_panels == 1 ? kernel_with<T, 1>(pair) : kernel_with<T, 2>(pair);
}

}  // namespace

void launch_paired_convs(const PairedConvs& pair) {
  const bool half = pair.first.op.dtype == DType::kF16;
  start_large(pair.first, half ? kernel_for<__half>(pair) : kernel_for<__nv_bfloat16>(pair),
              {pair.blocks, kConsumers + kWarpgroup, sizeof(Shared)}, pair);
}

}  // namespace twinfuse::native
