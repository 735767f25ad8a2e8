// A warp keeps its part of the filter in registers, as the left operand. So a block copies and
// normalizes the input once for all its columns. The filter's rows are in the order that leaves a thread
// neighbouring channels.
#include "native/conv/pointwise/resident_results.cuh"

namespace twinfuse::native::pointwise {
namespace {

// A lane reads whole Packs, four lanes to a row. Two neighbouring rows then fill all banks.
struct ForPackLoads {
  static constexpr int kThreads = Resident::kThreads;

  template <int kPacks>
  __device__ static unsigned place(unsigned row, unsigned pack) {
    return row * kPacks + (kPacks == 4 ? pack : pack ^ row % 2 * 4);
  }
};

// What a thread has: kWidth channels of the result, in kRows of each 16 rows. Its warp sums kOwnPacks of a
// row.
template <int kDepth, bool kGates>
struct Part {
  static constexpr Resident kShape{kDepth, kGates};
  static constexpr int kWidth = kShape.width(), kSplits = kShape.is_split() ? 2 : 1, kRows = 4 / kSplits,
                       kOwnPacks = kDepth / kVector / kSplits, kWarpColumns = kShape.warp_columns(),
                       kTileRows = kShape.tile_rows(), kStageCount = kShape.stages(),
                       kStageBytes = kShape.stage_bytes();
  static constexpr bool kHasRoom =
      kWidth < kVector || kDepth < 128;  // For a prologue's constants, in registers.

  using Input = Panel<kDepth, kTileRows, ForPackLoads>;
  using X = Panel<Resident::kGatedColumns, kTileRows, ForMatrixLoads<Resident::kThreads>>;
  using Sums = float[2][kWidth / 2][4];  // For each eight rows and two channels.
  using Filter = uint4[kOwnPacks / 2][kWidth / 2];
};

// Terms 8 * pack and on, of this thread's channels.
template <int kWidth>
__device__ __forceinline__ void load_terms(const Convolution& conv, bool transposed, int column, int pack,
                                           Pairs (&terms)[kWidth]) {
  if (!transposed) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c)
      terms[c] = Pairs::load(conv.filter.data, conv.filter.at(column + c, pack));
    return;
  }
  using Row = Pack<unsigned, kWidth / 2>;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const auto load = [&](int k) {
      return Row::load(conv.filter.data, (k * conv.columns + column) / (1U * kWidth));
    };
    const Row even = load(pack * kVector + 2 * i), odd = load(pack * kVector + 2 * i + 1);
#pragma unroll
    for (int c = 0; c < kWidth; ++c)
      terms[c].values[i] = __byte_perm(even.values[c / 2], odd.values[c / 2], c % 2 == 0 ? 0x5410 : 0x7632);
  }
}

// A Pack of each operand makes two products. The terms of a sum are thus out of order, alike in both.
template <class Own>
__device__ __forceinline__ void load_filter(const Convolution& conv, bool transposed, int column,
                                            int first_pack, typename Own::Filter& filter) {
#pragma unroll
  for (int step = 0; step < Own::kOwnPacks / 4; ++step) {
    const int pack = first_pack + 4 * step;
    Pairs terms[Own::kWidth];
    load_terms(conv, transposed, min(column, conv.columns - Own::kWidth), min(pack, conv.input.packs - 1),
               terms);
#pragma unroll
    for (int i = 0; i < Own::kWidth; ++i) {
      const unsigned *low = terms[i / 2 * 2].values + i % 2 * 2,
                     *high = terms[i / 2 * 2 + 1].values + i % 2 * 2;
      filter[2 * step + i % 2][i / 2] =
          pack < conv.input.packs ? uint4{low[0], high[0], low[1], high[1]} : uint4{};
    }
  }
}

// On 16 rows, which start `at` bytes into the stages.
template <class T, class Own>
__device__ __forceinline__ void multiply(const Place (&inputs)[2], unsigned at,
                                         const typename Own::Filter& filter, typename Own::Sums& sums) {
  constexpr int kOwnPairs = Own::kWidth / 2, kEights = 2;
#pragma unroll
  for (int step = 0; step < Own::kOwnPacks / 4; ++step) {
    uint4 packs[kEights];
#pragma unroll
    for (int i = 0; i < kEights; ++i) packs[i] = inputs[i].beside(step % 2 * 4).in(at)[step / 2 * 8];
#pragma unroll
    for (int i = 0; i < 2 * kEights * kOwnPairs; ++i) {
      const int half = i / (kEights * kOwnPairs), eight = i / kOwnPairs % kEights, pair = i % kOwnPairs;
      const uint4 own = packs[eight];
      multiply_add<T>(sums[eight][pair], filter[2 * step + half][pair],
                      half == 0 ? uint2{own.x, own.y} : uint2{own.z, own.w});
    }
  }
}

// Hands the sums of its second eight rows to the other warp, whose first eight they are.
template <class Own>
__device__ __forceinline__ void join(int warp, typename Own::Sums& sums) {
  static_assert(Own::kTileRows == Resident::kWarpRows, "Only the ring's barrier comes between two calls.");
  const int other = warp ^ 1;
  Quad* const handed =
      &shared_memory<Quad>() + Own::kStageCount * Own::kStageBytes / sizeof(Quad) + threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < Own::kWidth / 2; ++i)
    Quad::of(sums[1][i]).store(handed, i * Resident::kThreads + 32 * other);
  __barrier_sync_count(1 + min(warp, other), 64);
#pragma unroll
  for (int i = 0; i < Own::kWidth / 2; ++i) {
    const Quad theirs = Quad::load(handed, i * Resident::kThreads + 32 * warp);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[0][i][j] += theirs[j];
  }
}

// With kRelu, it is known to have a prologue with a ReLU.
template <class T, int kDepth, bool kGates = false, bool kRelu = false>
__global__ void __launch_bounds__(Resident::kThreads)
    resident_kernel(const __grid_constant__ Convolution conv, const __grid_constant__ Launch launch) {
  using Own = Part<kDepth, kGates>;
  using Input = typename Own::Input;
  const int across = conv.tile_columns / Own::kWarpColumns, warp = __shfl_sync(~0U, threadIdx.x / 32, 0),
            lane = threadIdx.x % 32;
  // Two warps that join their sums are neighbours.
  const int down = Own::kSplits > 1 ? warp % 2 : warp / across,
            beside = Own::kSplits > 1 ? warp / 2 : warp % across;
  const int first_column = blockIdx.x * conv.tile_columns + beside * Own::kWarpColumns,
            column = first_column + lane / 4 * Own::kWidth;
  const bool has_work = beside < across && down < conv.warps_down && first_column < conv.columns;
  const int split = down % Own::kSplits, first_pack = split * Own::kOwnPacks + lane % 4;
  typename Own::Filter filter;
  const auto load_own_filter = [&] {
    launch.op.kind == core::OpKind::kDataGrad ? load_filter<Own>(conv, true, column, first_pack, filter)
                                              : load_filter<Own>(conv, false, column, first_pack, filter);
  };
  // Loads return in order. The products set the pace of the deepest kernel, so it must start them early.
  if (kDepth == Resident::kDeepest) load_own_filter();

  const Input panel(conv.input, 0, 0, false);
  const typename Own::X x(conv.x, blockIdx.x, Input::kSize, false, conv.tile_columns / kVector);
  int copied = blockIdx.y;
  const auto copy = [&](unsigned stage) {
    if (copied >= conv.row_tiles) return;
    panel.copy(stage, conv.first_row(copied), conv.rows);
    if constexpr (kGates) x.copy(stage, conv.first_row(copied), conv.rows);
    copied += conv.row_shares;
  };
  Ring<Own::kStageCount, Readers::kBlock, decltype(copy)> ring(Own::kStageBytes, copy);
  using Wide = Pack<float, kVector>;
  const core::ActivationStage relu{Activation::kRelu},
      &activation = kRelu ? relu : launch.op.prologue.activation;
  const bool normalizes = !kGates && (kRelu || launch.op.prologue.affine) && panel.pack() < conv.input.packs;
  const auto load = [&](Port port) {
    return normalizes ? Wide::load(launch.args[port], panel.pack()) : Wide{};
  };
  const Wide scale = load(Port::kScale), bias = load(Port::kBias);
  const auto apply_prologue = [&](unsigned stage) {
    if (!normalizes) return;
    normalize_all<T, Resident::kThreads, Input::kSize / Resident::kThreads>(
        panel.own(stage), Own::kHasRoom ? scale : load(Port::kScale),
        Own::kHasRoom ? bias : load(Port::kBias), activation);
  };

  if (kDepth < Resident::kDeepest) load_own_filter();
  const auto eight = [&](int i) {
    return Place(ForPackLoads::place<Input::kPacks>(8 * i + lane / 4, first_pack));
  };
  const Place inputs[] = {eight(split), eight(1 - split)};
  std::conditional_t<kGates, GatedResults<T, Own>, Results<T, Own>> results(conv, launch, column);
  // A split tile has only 16 rows, so the loop over them runs once.
  const int start = Own::kSplits > 1 ? 0 : down * Resident::kWarpRows,
            row_step = Own::kSplits > 1 ? Own::kTileRows : pinned(conv.warps_down * Resident::kWarpRows);
#pragma unroll 1
  for (int tile = blockIdx.y; tile < conv.row_tiles; tile += conv.row_shares) {
    const unsigned stage = ring.next(apply_prologue);
    if (!has_work) continue;
    const int first_row = conv.first_row(tile) + 8 * split + lane % 4 * 2;
#pragma unroll 1
    for (int row = start; row < Own::kTileRows; row += row_step) {
      typename Own::Sums sums = {};
      multiply<T, Own>(inputs, stage + row * kDepth * sizeof(T), filter, sums);
      if constexpr (Own::kSplits > 1) join<Own>(warp, sums);
      results.add(first_row + row, stage, sums);
    }
  }
  if (has_work)
    results.end(static_cast<double2*>(launch.workspace) +
                (blockIdx.y * conv.warps_down + down) * conv.columns + column);
}

template <class T, int kDepth = Resident::kShallowest>
auto kernel_for(Resident shape, const core::Prologue& prologue) {
  if constexpr (kDepth < Resident::kDeepest) {
    if (shape.depth > kDepth) return kernel_for<T, 2 * kDepth>(shape, prologue);
  } else if (shape.gates) {
    return resident_kernel<T, kDepth, true>;
  } else if (prologue.affine && prologue.activation.function == Activation::kRelu) {
    return resident_kernel<T, kDepth, false, true>;
  }
  return resident_kernel<T, kDepth>;
}

}  // namespace

void launch_resident(Resident shape, const Convolution& conv, const Launch& launch) {
  start_large(launch,
              launch.op.dtype == DType::kF16 ? kernel_for<__half>(shape, launch.op.prologue)
                                             : kernel_for<__nv_bfloat16>(shape, launch.op.prologue),
              {dim3(conv.column_tiles, conv.row_shares), Resident::kThreads,
               shape.stages() * shape.stage_bytes() + shape.handed_bytes()},
              conv, launch);
}

}  // namespace twinfuse::native::pointwise
