// A 1x1 convolution's weight gradient, and kProducts. A warp has 32 channels of the left tensor, and all the
// block's channels of the right one.
#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {
namespace {

using Left = Panel<Products::kLeft, kStepLength>;
using Right = Panel<Products::kRight, kStepLength>;

constexpr int kColumnBlocks = Products::kRight / 8;
using Sums = float[2][kColumnBlocks + 1][4];  // The last block multiplies by ones.

template <class T>
__device__ __forceinline__ void multiply(const Place& lefts, const Place& rights, unsigned stage,
                                         Sums& sums) {
  const unsigned ones = narrow<T>(1, 1);
#pragma unroll
  for (int row = 0; row < kStepLength; row += 16) {
    uint4 left[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      left[i] = load_four_transposed(lefts.beside(2 * i).in(stage) + row * Left::kPacks);
      multiply_add<T>(sums[i][kColumnBlocks], left[i], {ones, ones});
    }
#pragma unroll
    for (int j = 0; j < kColumnBlocks; j += 2) {
      const uint4 right = load_four_transposed(rights.beside(j).in(stage) + row * Right::kPacks);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_add<T>(sums[i][j], left[i], {right.x, right.y});
        multiply_add<T>(sums[i][j + 1], left[i], {right.z, right.w});
      }
    }
  }
}

__device__ __forceinline__ void store_part(const Products& products, const Launch& launch, int first_left,
                                           int first_right, int part, const Sums& totals) {
  const int lefts = products.left.packs * kVector, rights = products.right.packs * kVector,
            lane = threadIdx.x % 32;
  const bool has_sums = launch.op.kind == core::OpKind::kProducts;
  float* const matrix =
      static_cast<float*>(launch.workspace) + std::size_t{1} * part * lefts * (rights + int{has_sums});
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int left = first_left + 8 * i + lane / 4;
    if (left >= lefts) break;
#pragma unroll
    for (int j = 0; j < 2 * kColumnBlocks; ++j) {
      const int right = first_right + j / 2 * 8 + lane % 4 * 2 + j % 2;
      if (right < rights)
        matrix[products.x_is_left ? right * lefts + left : left * rights + right] =
            totals[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
    if (has_sums && first_right == 0 && lane % 4 == 0)
      matrix[lefts * rights + left] = totals[i / 2][kColumnBlocks][i % 2 * 2];
  }
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    products_kernel(const __grid_constant__ Products products, const __grid_constant__ Launch launch) {
  using Wide = Pack<float, kVector>;
  const int tiles = products.left_tiles * products.right_tiles, tile = blockIdx.x % tiles,
            part = blockIdx.x / tiles;
  const int left_tile = tile % products.left_tiles, right_tile = tile / products.left_tiles;
  // x repeats its last row, since a prologue could turn a zero into an Inf.
  const Left left(products.left, left_tile, 0, products.x_is_left);
  const Right right(products.right, right_tile, Left::kSize, !products.x_is_left);
  const Place lefts(in_halves<Left::kPacks>(threadIdx.x / 32 * 4)),
      rights(Left::kSize + in_packs<Right::kPacks>(0));
  int copied = part;
  const auto copy = [&](unsigned stage) {
    if (copied >= products.steps) return;
    left.copy(stage, copied * kStepLength, products.rows);
    right.copy(stage, copied * kStepLength, products.rows);
    copied += products.parts;
  };
  Ring<kStages, Readers::kBlock, decltype(copy)> ring(Products::kStageBytes, copy);

  const int x_pack = products.x_is_left ? left.pack() : right.pack();
  const bool normalizes = launch.op.prologue.affine && x_pack * kVector < launch.op.shape.c;
  const Wide scale = normalizes ? Wide::load(launch.args[Port::kScale], x_pack) : Wide{},
             bias = normalizes ? Wide::load(launch.args[Port::kBias], x_pack) : Wide{};
  const auto apply_prologue = [&](unsigned stage) {
    if (!normalizes) return;
    uint4* const own = products.x_is_left ? left.own(stage) : right.own(stage);
#pragma unroll 1
    for (int at = 0; at < (products.x_is_left ? Left::kSize : Right::kSize); at += 2 * kBlockThreads)
      normalize<T, kBlockThreads>(own + at, scale, bias, launch.op.prologue.activation);
  };

  const int first_left = left_tile * Products::kLeft + threadIdx.x / 32 * 32;
  const bool has_channels = first_left < products.left.packs * kVector;
  Sums totals = {};
#pragma unroll 1
  for (int step = part; step < products.steps;) {
    Sums sums = {};
#pragma unroll 1
    for (int i = 0; i < kRowsInRun / kStepLength && step < products.steps; ++i, step += products.parts) {
      const unsigned stage = ring.next(apply_prologue);
      if (has_channels) multiply<T>(lefts, rights, stage, sums);
    }
#pragma unroll
    for (int i = 0; i < 8 * (kColumnBlocks + 1); ++i)
      totals[i / 4 % 2][i / 8][i % 4] += sums[i / 4 % 2][i / 8][i % 4];
  }
  store_part(products, launch, first_left, right_tile * Products::kRight, part, totals);
}

}  // namespace

void launch_products(const Products& products, const Launch& launch) {
  start_large(launch,
              launch.op.dtype == DType::kF16 ? products_kernel<__half> : products_kernel<__nv_bfloat16>,
              {products.parts * products.left_tiles * products.right_tiles, kBlockThreads,
               kStages * Products::kStageBytes},
              products, launch);
}

}  // namespace twinfuse::native::pointwise
