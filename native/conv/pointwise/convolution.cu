// A warp multiplies 64 rows by 32 columns. The filter's rows lie in shared memory in the order that leaves
// each thread eight neighbouring channels, so that results go from registers straight to memory.
#include "native/conv/pointwise/epilogues.cuh"
#include "native/conv/pointwise/ring.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kRowPacks = kStepLength / kVector, kCopiedRows = kBlockThreads / kRowPacks;

// Of a Pack in a stage, which has the input's rows and then the filter's.
__device__ int swizzled(int row, int pack) { return row * kRowPacks + (pack ^ (row / 2 % kRowPacks)); }

__device__ int first_column(const Convolution& conv) {
  return blockIdx.x % conv.column_tiles * conv.tile_columns();
}
__device__ int row_share(const Convolution& conv) { return blockIdx.x / conv.column_tiles; }
__device__ int first_row(const Convolution& conv, int tile) {
  return (conv.reversed ? conv.row_tiles - 1 - tile : tile) * conv.tile_rows();
}

// Goes through all steps of all the block's tiles. A thread has one Pack of every 32nd row.
struct Copier {
  __device__ __forceinline__ void operator()(uint4* stage) {
    if (tile >= conv.row_tiles) return;
    const bool corrects = step < conv.correction_steps;
    const Matrix &input = corrects ? conv.z : conv.input, &filter = corrects ? conv.correction : conv.filter;
    const int own = threadIdx.x / kRowPacks,
              pack = (corrects ? step : step - conv.correction_steps) * kRowPacks + threadIdx.x % kRowPacks;
    const int row = first_row(conv, tile) + own,
              column = first_column(conv) + own % 8 / 2 * 8 + own / 8 * 2 + own % 2;
    uint4* to = stage + swizzled(own, threadIdx.x % kRowPacks);
#pragma unroll 2
    for (int i = 0; i < tile_rows; i += kCopiedRows, to += kBlockThreads)
      start_copy(to, input, row + i, conv.rows, pack);
#pragma unroll 1
    for (int i = 0; i < conv.tile_columns(); i += kCopiedRows, to += kBlockThreads)
      start_copy(to, filter, column + i, conv.columns, pack);
    if (++step < conv.steps) return;
    step = 0;
    tile += conv.row_shares;
  }

  const Convolution& conv;
  int tile = row_share(conv), step = 0, tile_rows = conv.tile_rows();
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
  const int end = conv.tile_rows() * kRowPacks;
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
  const int lane = threadIdx.x % 32;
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
  Ring<Copier> ring(conv.stage_bytes(), Copier{conv});
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, down = warp / conv.warps_across;
  const int own_row = down * Convolution::kWarpRows,
            own_column = warp % conv.warps_across * Convolution::kWarpColumns;
  const int filter_row = conv.tile_rows() + own_column, column = first_column(conv) + own_column;
  const bool has_columns = column < conv.columns;
  Kind<T> epilogue(conv, launch, column / kVector + lane % 4);
#pragma unroll 1
  for (int tile = row_share(conv); tile < conv.row_tiles; tile += conv.row_shares) {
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
  epilogue.end(row_share(conv) * (kWarps / conv.warps_across) + down);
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
      {conv.row_shares * conv.column_tiles, kBlockThreads, kStages * conv.stage_bytes()}, conv, launch);
}

}  // namespace twinfuse::native::pointwise
