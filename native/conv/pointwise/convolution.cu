// A warp multiplies 64 rows by 32 columns. The filter's rows lie in shared memory in the order that leaves
// each thread eight neighbouring channels, so that results go from registers straight to memory.
#include "native/conv/pointwise/epilogues.cuh"
#include "native/conv/pointwise/ring.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kRowPacks = kStepLength / kVector, kCopiedRows = kBlockThreads / kRowPacks;
constexpr int kSmallFilter = 8192;  // Elements of a block's part of it.

// Of a Pack in a stage, which has the input's rows and then the filter's.
__device__ unsigned swizzled(unsigned row, unsigned pack) {
  return row * kRowPacks + (pack ^ (row / 2 % kRowPacks));
}

__device__ int first_column(const Convolution& conv) { return blockIdx.x * conv.tile_columns; }
__device__ int first_row(const Convolution& conv, int tile) {
  return (conv.reversed ? conv.row_tiles - 1 - tile : tile) * conv.tile_rows;
}

// A thread's Pack of every 32nd row. The last row stands in for those beyond it, whose results are dropped.
template <int kFewest, Fetch kFetch>
__device__ __forceinline__ void copy_rows(uint4* to, const Matrix& from, int count, int row, int rows,
                                          int pack) {
  const bool exists = pack < from.packs;
  const uint4* const first = static_cast<const uint4*>(from.data) + from.first + (exists ? pack : 0);
  const auto copy = [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; i += kCopiedRows)
      start_copy<kFetch>(to + i * kRowPacks, first + 1U * min(row + i, rows - 1) * from.pitch, exists);
  };
  copy(0, kFewest);
  if (count > kFewest) copy(kFewest, 2 * kFewest);
  if (count > 2 * kFewest) copy(2 * kFewest, 4 * kFewest);
}

// Goes through all steps of all the block's tiles.
template <bool kMayCorrect>
class Copier {
 public:
  __device__ explicit Copier(const Convolution& conv) : conv_(conv) {}

  __device__ __forceinline__ void operator()(uint4* stage) {
    if (tile_ >= conv_.row_tiles) return;
    if (kMayCorrect && step_ < conv_.correction_steps) {
      copy(stage, conv_.z, conv_.correction, step_);
    } else {
      copy(stage, conv_.input, conv_.filter, kMayCorrect ? step_ - conv_.correction_steps : step_);
    }
    if (++step_ < conv_.steps) return;
    step_ = 0;
    tile_ += conv_.row_shares;
  }

 private:
  __device__ __forceinline__ void copy(uint4* stage, const Matrix& input, const Matrix& filter, int step) {
    const unsigned own = threadIdx.x / kRowPacks, pack = step * kRowPacks + threadIdx.x % kRowPacks;
    uint4* const to = stage + swizzled(own, threadIdx.x % kRowPacks);
    copy_rows<Convolution::kWarpRows, Fetch::kWholeLine>(to, input, conv_.tile_rows,
                                                         first_row(conv_, tile_) + own, conv_.rows, pack);
    if (filters_left_ == 0) return;
    --filters_left_;
    uint4* const below = to + conv_.tile_rows * kRowPacks;
    const int row = first_column(conv_) + own % 8 / 2 * 8 + own / 8 * 2 + own % 2;
    constexpr int kFewest = Convolution::kWarpColumns;
    // All blocks would queue for a small filter at the same few places in the L2 cache.
    if (conv_.steps * conv_.tile_columns * kStepLength <= kSmallFilter) {
      copy_rows<kFewest, Fetch::kAgain>(below, filter, conv_.tile_columns, row, conv_.columns, pack);
    } else {
      copy_rows<kFewest, Fetch::kOnce>(below, filter, conv_.tile_columns, row, conv_.columns, pack);
    }
  }

  const Convolution& conv_;
  int tile_ = blockIdx.y, step_ = 0;
  // If each stage always gets the same step, it keeps its part of the filter.
  unsigned filters_left_ = kStages % conv_.steps == 0 ? kStages : ~0U;
};

template <class T>
__device__ __forceinline__ void apply_prologue(const Convolution& conv, const Launch& launch, int step,
                                               uint4* stage) {
  using P = Pack<T, kVector>;
  const int pack = step * kRowPacks + threadIdx.x % kRowPacks;
  if (!launch.op.prologue.affine || pack >= conv.input.packs) return;
  using Wide = Pack<float, kVector>;
  const Wide scale = Wide::load(launch.args[Port::kScale], pack),
             bias = Wide::load(launch.args[Port::kBias], pack);
  const int end = conv.tile_rows * kRowPacks;
#pragma unroll 1
  for (int at = swizzled(threadIdx.x / kRowPacks, threadIdx.x % kRowPacks); at < end; at += 2 * kBlockThreads)
    normalize_two<P>(stage, at, scale, bias, launch.op.prologue.activation);
}

using Sums = float[4][4][4];  // For each 16 rows and 8 columns.

__device__ __forceinline__ float& element(Sums& sums, int row, int channel) {
  return sums[row / 2][channel / 2][row % 2 * 2 + channel % 2];
}

template <class T>
__device__ __forceinline__ void multiply(const uint4* input, const uint4* filter, Sums& sums) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int pack = 0; pack < kRowPacks; pack += 2) {
    uint4 columns[2];
#pragma unroll
    for (int j = 0; j < 2; ++j)
      columns[j] = load_four(filter + swizzled(16 * j + lane / 16 * 8 + lane % 8, pack + lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 rows = load_four(input + swizzled(16 * i + lane % 16, pack + lane / 16));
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
  using Copy = Copier<Kind<T>::kHasCorrection>;
  Ring<Copy> ring(conv.stage_bytes(), Copy(conv));
  const int across = conv.tile_columns / Convolution::kWarpColumns, warp = threadIdx.x / 32,
            lane = threadIdx.x % 32;
  const int own_row = warp / across * Convolution::kWarpRows,
            own_column = warp % across * Convolution::kWarpColumns;
  const int filter_row = conv.tile_rows + own_column, column = first_column(conv) + own_column;
  const bool has_columns = column < conv.columns;
  Kind<T> epilogue(conv, launch, column / kVector + lane % 4);
#pragma unroll 1
  for (int tile = blockIdx.y; tile < conv.row_tiles; tile += conv.row_shares) {
    if (has_columns) epilogue.begin(first_row(conv, tile) + own_row + lane / 4);
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < conv.steps; ++step) {
      const uint4* const stage = ring.next([&](uint4* own) {
        if constexpr (Kind<T>::kHasPrologue) apply_prologue<T>(conv, launch, step, own);
      });
      if (has_columns) multiply<T>(stage + own_row * kRowPacks, stage + filter_row * kRowPacks, sums);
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
