// One block an SM. A thread copies the factors' tiles into a pipeline; two warpgroups take the output's tiles
// in turn, so that one multiplies while the other finishes and stores.
#include "native/conv/sm90/panel_rows.cuh"
#include "native/conv/sm90/pipeline.cuh"
#include "native/conv/sm90/tiled_epilogue.cuh"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kInputBytes = kTileRows * kPanelRowBytes;
// Hardware barriers. The first two have one for each warpgroup.
constexpr int kTurn = 1, kTileDone = 3, kAllDone = 5;
constexpr Address kStreamed = ~0U;  // Each stage brings its own tile of the filter.

template <int kColumns>
struct Shared {
  alignas(1024) std::byte tiles[kTileMemory];
  ColumnTables<kColumns> tables;
  Pipeline::Barriers pipeline;
  std::uint64_t filter_ready, result_ready[2];
};

// This block's share of the output.
template <int kColumns>
struct Share {
  __device__ explicit Share(const TiledConv& of)
      : conv(of),
        row_share(blockIdx.x / of.column_tiles),
        first_column(blockIdx.x % of.column_tiles * kColumns),
        tiles((of.row_tiles - row_share + of.row_shares - 1) / of.row_shares) {}

  __device__ int first_row(int tile) const {
    const int index = row_share + tile * conv.row_shares;
    return (conv.reversed ? conv.row_tiles - 1 - index : index) * kTileRows;
  }

  const TiledConv& conv;
  int row_share, first_column, tiles;
};

// One panel of a tile's sum: 64 channels at one tap of the filter, or of the correction.
struct Step {
  bool correction;
  int c, tap, r, s;
};

template <bool kForward, class Body>
__device__ __forceinline__ void for_each_step(const TiledConv& conv, const Body& body) {
  for (int c = 0; !kForward && c < conv.correction_panels * kPanel; c += kPanel) body(Step{true, c});
  for (int r = 0, tap = 0; r < conv.shape.r; ++r) {
    for (int s = 0; s < conv.shape.s; ++s, ++tap) {
      for (int c = 0; c < conv.panels * kPanel; c += kPanel) body(Step{false, c, tap, r, s});
    }
  }
}

template <int kColumns, bool kForward>
__device__ __forceinline__ void load_filter_tile(Address to, const Share<kColumns>& share, Mbarrier done,
                                                 const Step& step) {
  const TiledConv& conv = share.conv;
  if (kForward || step.correction) {
    load(to, kForward ? conv.filter : conv.correction, done, step.c, step.tap, share.first_column);
  } else if constexpr (!kForward) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kPanel) {
      load(to + column * kPanelRowBytes, conv.filter, done, share.first_column + column,
           conv.shape.r * conv.shape.s - 1 - step.tap, step.c);
    }
  }
}

template <int kColumns, bool kForward>
__device__ __forceinline__ void produce(const Share<kColumns>& share, Pipeline pipeline,
                                        const Shared<kColumns>& shared) {
  const TiledConv& conv = share.conv;
  const core::Geometry& g = conv.shape;
  const Mbarrier filter_ready{address_of(&shared.filter_ready)};
  filter_ready.arrive_expecting(conv.resident_bytes);
  if (conv.resident_bytes > 0) {
    Address to = address_of(shared.tiles);
    for_each_step<kForward>(conv, [&](const Step& step) {
      load_filter_tile<kColumns, kForward>(to, share, filter_ready, step);
      to += kColumns * kPanelRowBytes;
    });
  }
  for (int tile = 0; tile < share.tiles; ++tile) {
    const int row = share.first_row(tile), line = row / conv.width;
    const Corner corner{row % conv.width * g.stride_w - g.pad_left,
                        line % conv.height * g.stride_h - g.pad_top, line / conv.height};
    for_each_step<kForward>(conv, [&](const Step& step) {
      pipeline.fill(conv.stage_bytes, [&](Address stage, Mbarrier done) {
        if (step.correction || conv.pointwise) {
          load(stage, step.correction ? conv.z : conv.input, done, step.c, row);
        } else {
          load_windows(stage, conv.input, done, step.c, corner, step.s * g.dilation_w, step.r * g.dilation_h);
        }
        if (conv.resident_bytes == 0)
          load_filter_tile<kColumns, kForward>(stage + kInputBytes, share, done, step);
      });
    });
  }
}

// `resident` is the filter's tile for the first step, or kStreamed.
template <class T, Sum kFilter, int kCount, class Started>
__device__ __forceinline__ void multiply_steps(Pipeline& pipeline, int steps, Address resident,
                                               float (&tile)[2][kCount], bool add, const Started& started) {
  pin(tile[0]);
  pin(tile[1]);
  pipeline.consume(
      steps,
      [&](Address stage, int step) {
        const Address filter =
            resident != kStreamed ? resident + step * 2 * kCount * kPanelRowBytes : stage + kInputBytes;
#pragma unroll
        for (int slice = 0; slice < kPanel / 16; ++slice) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            wgmma<T, 2 * kCount>(tile[half],
                                 WgmmaDescriptor<Sum::kAlongRows>(stage + half * kInputBytes / 2, slice),
                                 WgmmaDescriptor<kFilter>(filter, slice), add || step > 0 || slice > 0);
          }
        }
      },
      started);
  pin(tile[0]);
  pin(tile[1]);
}

template <int kColumns>
__device__ void load_tile(Address to, const CUtensorMap& map, Mbarrier done, int column, int row) {
#pragma unroll
  for (int i = 0; i < kColumns / kPanel; ++i) load(to + i * kInputBytes, map, done, column + i * kPanel, row);
}

// The workspace becomes [row_shares, columns] of double2.
template <int kColumns, class Epilogue>
__device__ __forceinline__ void store_block_sums(const Share<kColumns>& share, Epilogue& epilogue,
                                                 double2* warps) {
  barrier_sync(kAllDone, kConsumers);
  epilogue.store_sums(warps + threadIdx.x / 32 * kColumns);
  barrier_sync(kAllDone, kConsumers);
  const Launch& launch = share.conv.launch;
  const int column = share.first_column + threadIdx.x;
  if (threadIdx.x >= kColumns || column >= share.conv.columns) return;
  double2 total{0, 0};
  for (int warp = 0; warp < kConsumers / 32; ++warp) total += warps[warp * kColumns + threadIdx.x];
  static_cast<double2*>(launch.workspace)[share.row_share * share.conv.columns + column] = total;
}

// The warpgroup that takes a tile changes its first stages, with the op's prologue or else with its tail.
template <class T, bool kNormalizes>
__device__ __forceinline__ void change_input(const TiledConv& conv, Pipeline pipeline, int first_row,
                                             bool writes) {
  using P = Pack<T, kVector>;
  const auto channels = static_cast<int>(conv.launch.op.shape.c);
  const typename PanelRows<T>::Rows rows{first_row, min(conv.rows - first_row, kTileRows)};
#pragma unroll 1
  for (int first = 0; first < channels; first += kPanel, pipeline.advance()) {
    const PanelRows<T> own(threadIdx.x % kWarpgroup, kWarpgroup, 1, first, channels);
    if constexpr (kNormalizes) {
      const Normalize<P> prologue(conv.launch, own.pack());
      own.apply(prologue, pipeline.acquire(), 0, rows, nullptr);
    } else {
      const PivotedTail<P> tail(conv.tail, own.pack(), writes && first_row == 0 && own.is_first());
      own.apply(tail, pipeline.acquire(), 0, rows, writes ? conv.tail.result : nullptr);
    }
  }
  proxy_fence();
}

template <class T, int kColumns, TileKind kKind, bool kNormalizes>
__device__ __forceinline__ void consume(const Share<kColumns>& share, Pipeline pipeline,
                                        Shared<kColumns>& shared) {
  using Epilogue = TileEpilogue<T, kColumns, kKind>;
  constexpr int kTileBytes = kTileRows * kColumns * 2;
  constexpr bool kReadsX = Epilogue::kReadsX;
  const TiledConv& conv = share.conv;
  const int own = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0),
            steps = conv.shape.r * conv.shape.s * conv.panels;
  const bool leader = threadIdx.x % kWarpgroup == 0;
  // The results' tiles are at the end of the memory, behind the pipeline.
  const Address result = address_of(shared.tiles) + kTileMemory - (own + 1) * kTileBytes;
  const Address x = conv.adds ? result - 2 * kTileBytes : result;
  const Mbarrier ready{address_of(&shared.result_ready[own])};

  const auto resident = [&](int step) -> Address {
    return conv.resident_bytes > 0 ? address_of(shared.tiles) + step * kColumns * kPanelRowBytes : kStreamed;
  };

  Epilogue epilogue(conv, shared.tables, share.first_column);
  for (int tile = own; tile < share.tiles; tile += 2) {
    const int row = share.first_row(tile);
    epilogue.begin(row);
    if (leader) {
      wait_for_stores();
      ready.arrive_expecting((int{conv.adds} + int{kReadsX}) * kTileBytes);
      if (conv.adds) load_tile<kColumns>(result, conv.addend, ready, share.first_column, row);
      if (kReadsX) load_tile<kColumns>(x, conv.x, ready, share.first_column, row);
    }
    __syncwarp();

    // Out of turn, a stage's barrier could be two phases behind, and look complete.
    if (tile > 0) barrier_sync(kTurn + own, kConsumers);
    Mbarrier{address_of(&shared.filter_ready)}.wait(0);
    pipeline.seek(tile * (conv.correction_panels + steps));
    if (kNormalizes || (kKind != TileKind::kStatistics && conv.tail.exists())) {
      change_input<T, kNormalizes>(conv, pipeline, row, share.first_column == 0);
      barrier_sync(kTileDone + own, kWarpgroup);
    }
    typename Epilogue::Tile sums;  // Not before, since that change needs their registers.
    const bool corrected = !Epilogue::kForward && conv.correction_panels > 0;
    const auto multiply = [&](typename Epilogue::Tile& into, bool add) {
      multiply_steps<T, Epilogue::kForward ? Sum::kAlongRows : Sum::kAcrossRows>(
          pipeline, steps, resident(conv.correction_panels), into, add, [&] {
            if (tile + 1 < share.tiles) barrier_arrive(kTurn + 1 - own, kConsumers);
          });
    };
    if (corrected) {
      multiply_steps<T, Sum::kAlongRows>(pipeline, conv.correction_panels, resident(0), sums, false, [] {});
      epilogue.scale_correction(sums);
    }
    if constexpr (Epilogue::kMultipliesDy) {
      typename Epilogue::Tile products = {};
      multiply(products, false);
      epilogue.add_multiplied(sums, products);
    } else {
      multiply(sums, corrected);
    }

    ready.wait(tile / 2 & 1);
    epilogue.finish(sums, result, x, row);
    proxy_fence();
    barrier_sync(kTileDone + own, kWarpgroup);
    if (!leader) continue;
#pragma unroll
    for (int i = 0; i < kColumns / kPanel; ++i)
      store(conv.output, result + i * kInputBytes, share.first_column + i * kPanel, row);
  }
  if (leader) wait_for_stores();
  __syncwarp();
  if constexpr (Epilogue::kSums) store_block_sums(share, epilogue, reinterpret_cast<double2*>(shared.tiles));
}

template <class T, int kColumns, TileKind kKind, bool kNormalizes = false>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    tiled_conv_kernel(const __grid_constant__ TiledConv conv) {
  auto& shared = shared_memory<Shared<kColumns>>();
  const Share<kColumns> share(conv);
  const Pipeline pipeline(address_of(shared.tiles) + conv.resident_bytes, conv.stage_bytes, conv.stages,
                          shared.pipeline);
  if (threadIdx.x == kConsumers) {
    pipeline.init(kWarpgroup / 32);
    Mbarrier{address_of(&shared.filter_ready)}.init(1);
    for (const std::uint64_t& barrier : shared.result_ready) Mbarrier{address_of(&barrier)}.init(1);
    proxy_fence();
  }
  if (kKind != TileKind::kStatistics && threadIdx.x < kColumns)
    shared.tables.fill(conv.launch, conv.columns, share.first_column, threadIdx.x,
                       conv.launch.op.has_general_stages());
  __syncthreads();
  if (threadIdx.x >= kConsumers) {
    lower_registers<24>();
    if (threadIdx.x == kConsumers)
      produce<kColumns, TileEpilogue<T, kColumns, kKind>::kForward>(share, pipeline, shared);
  } else {
    raise_registers<240>();
    consume<T, kColumns, kKind, kNormalizes>(share, pipeline, shared);
  }
}

template <class T, int kColumns>
void launch_as(const TiledConv& conv) {
  const core::Op& op = conv.launch.op;
  const bool forward = op.kind == core::OpKind::kConvForward, sums = op.convolves_and_sums();
  auto kernel = forward ? (sums ? tiled_conv_kernel<T, kColumns, TileKind::kStatistics>
                                : tiled_conv_kernel<T, kColumns, TileKind::kAffine>)
                        : (sums ? tiled_conv_kernel<T, kColumns, TileKind::kGradientSums>
                                : tiled_conv_kernel<T, kColumns, TileKind::kGradient>);
  if (op.prologue.affine) {
    kernel = tiled_conv_kernel<T, kColumns, TileKind::kStatistics, true>;
  } else if (op.has_general_stages() && forward) {
    kernel = op.activation().is_relu_or_none() ? tiled_conv_kernel<T, kColumns, TileKind::kMultipliedAffine>
                                               : tiled_conv_kernel<T, kColumns, TileKind::kGeneralAffine>;
  }
  if constexpr (kColumns == kPanel) {
    if (!op.activation().is_relu_or_none() && !forward)
      kernel = tiled_conv_kernel<T, kColumns, TileKind::kGeneralGradientSums>;
    if (op.prologue.factor != core::Factor::kNone) {
      kernel = sums ? tiled_conv_kernel<T, kColumns, TileKind::kMultipliedGradientSums>
                    : tiled_conv_kernel<T, kColumns, TileKind::kMultipliedGradient>;
    }
  }
  start_large(conv.launch, kernel,
              {conv.row_shares * conv.column_tiles, kConsumers + kWarpgroup, sizeof(Shared<kColumns>)}, conv);
}

}  // namespace

void launch_tiled_conv(const TiledConv& conv) {
  if (conv.launch.op.dtype == DType::kF16)
    return conv.tile_columns == kPanel ? launch_as<__half, kPanel>(conv)
                                       : launch_as<__half, 2 * kPanel>(conv);
  return conv.tile_columns == kPanel ? launch_as<__nv_bfloat16, kPanel>(conv)
                                     : launch_as<__nv_bfloat16, 2 * kPanel>(conv);
}

}  // namespace twinfuse::native
