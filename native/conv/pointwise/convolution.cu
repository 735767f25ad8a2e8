// A warp multiplies 64 rows by 32 columns. The filter's rows lie in shared memory in the order that leaves
// each thread eight neighbouring channels, so that results go from registers straight to memory.
#include "native/common/ring.cuh"
#include "native/conv/pointwise/epilogues.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kRowPacks = kStepLength / kVector, kCopiedRows = kBlockThreads / kRowPacks;

__device__ int first_column(const Convolution& conv) { return blockIdx.x * conv.tile_columns; }

// A thread's Pack of every 32nd row. The last row stands in for those beyond it, whose results are dropped.
template <int kFewest, Fetch kFetch>
__device__ __forceinline__ void copy_rows(uint4* to, const Matrix& from, int count, int row, int rows,
                                          int pack) {
  const bool exists = pack < from.packs;
  const auto copy = [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; i += kCopiedRows)
      start_copy<kFetch>(
          to + i * kRowPacks,
          static_cast<const uint4*>(from.data) + from.at(min(row + i, rows - 1), exists ? pack : 0), exists);
  };
  copy(0, kFewest);
  if (count > kFewest) copy(kFewest, 2 * kFewest);
  if (count > 2 * kFewest) copy(2 * kFewest, 4 * kFewest);
}

// Goes through all steps of all the block's tiles.
template <bool kMayCorrect>
class Copier {
 public:
  __device__ Copier(const Convolution& conv, const Place& own) : conv_(conv), own_(own) {
    const unsigned row = threadIdx.x / kRowPacks;
    row_ = pinned(conv.first_row(blockIdx.y) + row);
    filter_row_ = pinned(first_column(conv) + row % 8 / 2 * 8 + row / 8 * 2 + row % 2);
    steps_left_ = (conv.row_tiles - blockIdx.y + conv.row_shares - 1) / conv.row_shares * conv.steps;
    // If each stage always gets the same step, it keeps its part of the filter.
    last_filter_ = kStages % conv.steps == 0 ? steps_left_ - kStages : 0;
  }

  __device__ __forceinline__ void operator()(unsigned stage) {
    if (steps_left_ == 0) return;
    const int corrected = kMayCorrect ? conv_.correction_steps * kRowPacks : 0;
    if (kMayCorrect && pack_ < corrected) {
      copy(own_.in(stage), conv_.z, conv_.correction, pack_);
    } else {
      copy(own_.in(stage), conv_.input, conv_.filter, pack_ - corrected);
    }
    --steps_left_;
    pack_ += kRowPacks;
    if (pack_ < conv_.steps * kRowPacks) return;
    pack_ %= kRowPacks;
    row_ += conv_.row_step;
  }

 private:
  __device__ __forceinline__ void copy(uint4* to, const Matrix& input, const Matrix& filter, int pack) const {
    copy_rows<Convolution::kWarpRows, Fetch::kWholeLine>(to, input, conv_.tile_rows, row_, conv_.rows, pack);
    if (steps_left_ <= last_filter_) return;
    uint4* const below = to + conv_.tile_rows * kRowPacks;
    constexpr int kFewest = Convolution::kWarpColumns;
    if (conv_.has_small_filter) {
      copy_rows<kFewest, Fetch::kAgain>(below, filter, conv_.tile_columns, filter_row_, conv_.columns, pack);
    } else {
      copy_rows<kFewest, Fetch::kOnce>(below, filter, conv_.tile_columns, filter_row_, conv_.columns, pack);
    }
  }

  const Convolution& conv_;
  const Place& own_;
  int row_, filter_row_, steps_left_, last_filter_;
  unsigned pack_ = threadIdx.x % kRowPacks;
};

template <class T>
__device__ __forceinline__ void apply_prologue(const Convolution& conv, const Launch& launch, int step,
                                               uint4* own) {
  const int pack = step * kRowPacks + threadIdx.x % kRowPacks;
  if (!launch.op.prologue.affine || pack >= conv.input.packs) return;
  using Wide = Pack<float, kVector>;
  const Wide scale = Wide::load(launch.args[Port::kScale], pack),
             bias = Wide::load(launch.args[Port::kBias], pack);
  const int end = conv.tile_rows * kRowPacks;
#pragma unroll 1
  for (int at = 0; at < end; at += 2 * kBlockThreads)
    normalize<T, kBlockThreads>(own + at, scale, bias, launch.op.prologue.activation);
}

using Sums = float[4][4][4];  // For each 16 rows and 8 columns.

__device__ __forceinline__ float& element(Sums& sums, int row, int channel) {
  return sums[row / 2][channel / 2][row % 2 * 2 + channel % 2];
}

template <class T>
__device__ __forceinline__ void multiply(const Place& input, const Place& filter, unsigned stage,
                                         Sums& sums) {
#pragma unroll
  for (int pack = 0; pack < kRowPacks; pack += 2) {
    uint4 columns[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) columns[j] = load_four(filter.beside(pack).in(stage) + 16 * j * kRowPacks);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 rows = load_four(input.beside(pack).in(stage) + 16 * i * kRowPacks);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        multiply_add<T>(sums[i][2 * j], rows, {columns[j].x, columns[j].y});
        multiply_add<T>(sums[i][2 * j + 1], rows, {columns[j].z, columns[j].w});
      }
    }
  }
}

template <class T, template <class> class Kind>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    convolution_kernel(const __grid_constant__ Convolution conv, const __grid_constant__ Launch launch) {
  const Place own(swizzled<kRowPacks>(threadIdx.x / kRowPacks, threadIdx.x % kRowPacks));
  using Copy = Copier<Kind<T>::kHasCorrection>;
  Ring<kStages, Readers::kBlock, Copy> ring(conv.stage_bytes(), Copy(conv, own));
  const int across = conv.tile_columns / Convolution::kWarpColumns, warp = threadIdx.x / 32,
            lane = threadIdx.x % 32;
  const int own_row = warp / across * Convolution::kWarpRows,
            own_column = warp % across * Convolution::kWarpColumns;
  const Place input(own_row * kRowPacks + in_packs<kRowPacks>(0)),
      filter((conv.tile_rows + own_column) * kRowPacks + in_halves<kRowPacks>(0));
  const int column = first_column(conv) + own_column;
  const bool has_columns = column < conv.columns;
  Kind<T> epilogue(conv, launch, column / kVector + lane % 4);
#pragma unroll 1
  for (int tile = blockIdx.y; tile < conv.row_tiles; tile += conv.row_shares) {
    if (has_columns) epilogue.begin(conv.first_row(tile) + own_row + lane / 4);
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < conv.steps; ++step) {
      const unsigned stage = ring.next([&](unsigned copied) {
        if constexpr (Kind<T>::kHasPrologue) apply_prologue<T>(conv, launch, step, own.in(copied));
      });
      if (has_columns) multiply<T>(input, filter, stage, sums);
      if (!Kind<T>::kHasCorrection || step + 1 != conv.correction_steps) continue;
      const auto scale = epilogue.constants(Port::kScale), bias = epilogue.constants(Port::kBias);
#pragma unroll
      for (int i = 0; i < kOwnRows * kVector; ++i) {
        float& sum = element(sums, i / kVector, i % kVector);
        sum = fmaf(sum, scale[i % kVector], bias[i % kVector]);
      }
    }
    Values values;
#pragma unroll
    for (int i = 0; i < kOwnRows * kVector; ++i)
      values[i / kVector][i % kVector] = element(sums, i / kVector, i % kVector);
    if (has_columns) epilogue.finish(values);
  }
  epilogue.end((blockIdx.y * conv.tile_rows + own_row) / Convolution::kWarpRows);
}

struct Transpose {
  const std::uint16_t* from;
  std::uint16_t* to;
  unsigned rows, columns;

  __host__ __device__ std::int64_t count() const { return std::int64_t{rows} * columns; }
  __device__ void apply(std::int64_t item) const {
    const auto i = static_cast<unsigned>(item);
    to[i] = from[i % rows * columns + i / rows];
  }
};

template <class T>
auto kernel_for(const core::Op& op) {
  if (op.kind == core::OpKind::kDataGrad) return convolution_kernel<T, GradientEpilogue>;
  return op.prologue.affine || op.convolves_and_sums() ? convolution_kernel<T, StatisticsEpilogue>
                                                       : convolution_kernel<T, AffineEpilogue>;
}

}  // namespace

void launch_transpose(const Launch& launch, void* filter) {
  const core::Geometry& g = launch.op.shape;
  start_each(launch, Transpose{launch.args.as<std::uint16_t>(Port::kW), static_cast<std::uint16_t*>(filter),
                               static_cast<unsigned>(g.k), static_cast<unsigned>(g.c)});
}

void launch_convolution(const Convolution& conv, const Launch& launch) {
  start_large(
      launch,
      launch.op.dtype == DType::kF16 ? kernel_for<__half>(launch.op) : kernel_for<__nv_bfloat16>(launch.op),
      {dim3(conv.column_tiles, conv.row_shares), kBlockThreads, kStages * conv.stage_bytes()}, conv, launch);
}

}  // namespace twinfuse::native::pointwise
