// A block makes 16 x 16 results, and its warps share out the terms of their sums.
#include "native/common/divisor.hpp"
#include "native/common/mma.cuh"
#include "native/common/stages.cuh"
#include "native/conv/linear/offer.hpp"

namespace twinfuse::native {
namespace {

constexpr int kSide = 16, kWarps = kSide * kSide / 32;

// The terms that each row or column of the result takes from a tensor.
struct Operand {
  const void* data;
  int count, stride, term_stride;

  // Terms t and t + 1 of line i. Those past the end are zero.
  __device__ __forceinline__ unsigned pair(int i, int t, int terms) const {
    const auto at = [&](int term) -> unsigned {
      return i < count && term < terms
                 ? static_cast<const std::uint16_t*>(data)[i * stride + term * term_stride]
                 : 0;
    };
    return at(t) | at(t + 1) << 16;
  }
};

struct Linear {
  Launch first, second;
  Operand rows, columns;
  int terms;
};

// A column of ones follows the last, which makes a weight gradient's sums of dy.
template <class T>
__device__ __forceinline__ float sum_terms(const Linear& work, int first_row, int first_column) {
  constexpr unsigned kOnes = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;
  __shared__ float parts[kWarps][kSide][kSide];
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, place = threadIdx.x % 4 * 2;
  float sums[2][4] = {};
#pragma unroll 4
  for (int first = warp * 16; first < work.terms; first += kWarps * 16) {
    const auto pair = [&](const Operand& from, int i, int t) {
      return from.pair(i + line, first + place + t, work.terms);
    };
    const uint4 a{pair(work.rows, first_row, 0), pair(work.rows, first_row + 8, 0),
                  pair(work.rows, first_row, 8), pair(work.rows, first_row + 8, 8)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = first_column + 8 * half;
      const uint2 b{pair(work.columns, column, 0), pair(work.columns, column, 8)};
      multiply_add<T>(sums[half], a, column + line == work.columns.count ? uint2{kOnes, kOnes} : b);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    parts[warp][line + i / 2 % 2 * 8][i / 4 * 8 + place + i % 2] = sums[i / 4][i % 4];
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) total += parts[i][threadIdx.x / kSide][threadIdx.x % kSide];
  return total;
}

template <class T>
__global__ void __launch_bounds__(kSide* kSide) linear_kernel(const __grid_constant__ Linear work) {
  const core::Args &first = work.first.args, &second = work.second.args;
  const int first_row = blockIdx.x * kSide, first_column = blockIdx.y * kSide;
  const int row = first_row + threadIdx.x / kSide, column = first_column + threadIdx.x % kSide,
            i = row * work.columns.count + column;
  const bool inside = row < work.rows.count && column < work.columns.count;
  const float bias = inside && work.first.op.epilogue.affine == core::Affine::kBias
                         ? first.as<float>(Port::kBeta)[column]
                         : 0;
  const float u[1] = {inside && second[Port::kU] != nullptr ? static_cast<float>(second.as<T>(Port::kU)[i])
                                                            : 0};
  float value[1] = {sum_terms<T>(work, first_row, first_column) + bias};
  if (row < work.rows.count && column == work.columns.count && second[Port::kDBeta] != nullptr)
    second.as<float>(Port::kDBeta)[row] = value[0];
  if (!inside) return;
  const auto store = [&](void* to) { static_cast<T*>(to)[i] = round_all<Pack<T, 1>>(value)[0]; };
  if (work.first.op.kind == core::OpKind::kWeightGrad) return store(first[Port::kDw]);
  if (work.first.op.kind == core::OpKind::kDataGrad) {
    store(first[Port::kDx]);
    if (second[Port::kDx] == nullptr) return;
    chain_all(work.second.op.epilogue.activation, u, 0, value);
    return store(second[Port::kDx]);
  }
  activate_all(work.first.op.epilogue.activation, value);
  store(first[Port::kY]);
  if (second[Port::kY] == nullptr) return;
  activate_all(work.second.op.epilogue.activation, value);
  store(second[Port::kY]);
}

Linear lay_out(const Launch& first, const Launch& second) {
  const core::Args& args = first.args;
  const auto n = static_cast<int>(first.op.shape.n), c = static_cast<int>(first.op.shape.c),
             k = static_cast<int>(first.op.shape.k);
  if (first.op.kind == core::OpKind::kConvForward)
    return {first, second, {args[Port::kX], n, c, 1}, {args[Port::kW], k, c, 1}, c};
  if (first.op.kind == core::OpKind::kDataGrad)
    return {first, second, {args[Port::kDy], n, k, 1}, {args[Port::kW], c, 1, c}, k};
  return {first, second, {args[Port::kDy], k, 1, k}, {args[Port::kX], c, 1, c}, n};
}

}  // namespace

void launch_linear(const Launch& first, const Launch& second) {
  const Linear work = lay_out(first, second);
  const int columns = work.columns.count + (second.args[Port::kDBeta] != nullptr ? 1 : 0);
  start(first, first.op.dtype == DType::kF16 ? linear_kernel<__half> : linear_kernel<__nv_bfloat16>,
        {dim3(ceil_div(work.rows.count, kSide), ceil_div(columns, kSide)), kSide * kSide}, work);
}

}  // namespace twinfuse::native
