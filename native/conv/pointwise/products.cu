// A 1x1 convolution's weight gradient, and kProducts. A warp has 32 or 64 channels of the left tensor, and
// 64 of the right one.
#include "native/common/left_prologue.cuh"
#include "native/conv/pointwise/panel.cuh"
#include "native/conv/pointwise/staggered_prologue.cuh"

namespace twinfuse::native::pointwise {
namespace {

constexpr int kColumnBlocks = Products::kWarpRight / 8;

template <Products::Shape kName>
struct Block {
  static constexpr Products::Block kShape = Products::block(kName);
  static constexpr int kThreads = kShape.threads(), kResident = kShape.resident(), kStages = kShape.stages(),
                       kStageBytes = kShape.stage_bytes(), kRight = kShape.right,
                       kRightWarps = kRight / Products::kWarpRight, kRowBlocks = kShape.warp_left / 16;
  // A large block has no registers for totals, and adds its runs up in the workspace. They are longer, but
  // their error stays far below that of rounding dw to 16 bits.
  static constexpr bool kIsLarge = kName == Products::kLarge;
  static constexpr int kRunSteps = (kIsLarge ? 16 : 1) * kRowsInRun / kStepLength;

  using Sums = float[kRowBlocks][kColumnBlocks + 1][4];  // The last block multiplies by ones.
  using Left = Panel<kShape.left, kStepLength, ForMatrixLoads<kThreads>>;
  using Right = Panel<kRight, kStepLength, ForMatrixLoads<kThreads>>;
};

template <class T, class Own, bool kWithOnes, class Change>
__device__ __forceinline__ void multiply(const Place& lefts, const Place& rights, unsigned stage,
                                         const Change& change, typename Own::Sums& sums) {
  const unsigned ones = narrow<T>(1, 1);
#pragma unroll
  for (int row = 0; row < kStepLength; row += 16) {
    uint4 left[Own::kRowBlocks];
#pragma unroll
    for (int i = 0; i < Own::kRowBlocks; ++i) {
      left[i] = change(load_four_transposed(lefts.beside(2 * i).in(stage) + row * Own::Left::kPacks), i);
      if (kWithOnes) multiply_add<T>(sums[i][kColumnBlocks], left[i], {ones, ones});
    }
#pragma unroll
    for (int j = 0; j < kColumnBlocks; j += 2) {
      const uint4 right = load_four_transposed(rights.beside(j).in(stage) + row * Own::Right::kPacks);
#pragma unroll
      for (int i = 0; i < Own::kRowBlocks; ++i) {
        multiply_add<T>(sums[i][j], left[i], {right.x, right.y});
        multiply_add<T>(sums[i][j + 1], left[i], {right.z, right.w});
      }
    }
  }
}

// With `adds`, it adds to the part that is already in the workspace.
template <class Own>
__device__ __forceinline__ void store_part(const Products& products, const Launch& launch, int first_left,
                                           int first_right, int part, const typename Own::Sums& totals,
                                           bool adds) {
  const int lefts = products.left.packs * kVector, rights = products.right.packs * kVector,
            lane = threadIdx.x % 32;
  const unsigned left_pitch = products.x_is_left ? 1 : rights, right_pitch = products.x_is_left ? lefts : 1;
  const bool has_sums = !Own::kIsLarge && launch.op.kind == core::OpKind::kProducts;
  float* const matrix =
      static_cast<float*>(launch.workspace) + std::size_t{1} * part * lefts * (rights + int{has_sums});
#pragma unroll
  for (int i = 0; i < 2 * Own::kRowBlocks; ++i) {
    const int left = first_left + 8 * i + lane / 4;
    if (left >= lefts) break;
    float* const first = matrix + left * left_pitch + (first_right + lane % 4 * 2) * right_pitch;
#pragma unroll
    for (int j = 0; j < kColumnBlocks; ++j) {
      if (first_right + 8 * j >= rights) break;
      float* const to = first + 8 * j * right_pitch;
      float2 pair{totals[i / 2][j][i % 2 * 2], totals[i / 2][j][i % 2 * 2 + 1]};
      if (adds) pair = {pair.x + to[0], pair.y + to[right_pitch]};
      if (products.x_is_left) {
        to[0] = pair.x;
        to[right_pitch] = pair.y;
      } else {
        *reinterpret_cast<float2*>(to) = pair;
      }
    }
    if (has_sums && first_right == 0 && lane % 4 == 0)
      matrix[lefts * rights + left] = totals[i / 2][kColumnBlocks][i % 2 * 2];
  }
}

template <class T, class Own>
__global__ void __launch_bounds__(Own::kThreads, Own::kResident)
    products_kernel(const __grid_constant__ Products products, const __grid_constant__ Launch launch) {
  using Wide = Pack<float, kVector>;
  using Left = typename Own::Left;
  using Right = typename Own::Right;
  const int tiles = products.left_tiles * products.right_tiles, tile = blockIdx.x % tiles,
            part = blockIdx.x / tiles;
  const int left_tile = tile % products.left_tiles, right_tile = tile / products.left_tiles;
  // x repeats its last row, since a prologue could turn a zero into an Inf.
  const Left left(products.left, left_tile, 0, products.x_is_left, products.left_packs);
  const Right right(products.right, right_tile, Left::kSize, !products.x_is_left);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0),
            left_pack = warp / Own::kRightWarps * Own::kRowBlocks * 16 / kVector,
            right_pack = warp % Own::kRightWarps * kColumnBlocks;
  const Place lefts(in_halves<Left::kPacks>(left_pack)),
      rights(Left::kSize + in_packs<Right::kPacks>(right_pack));
  int copied = part;
  const auto copy = [&](unsigned stage) {
    if (copied >= products.steps) return;
    left.copy(stage, copied * kStepLength, products.rows);
    right.copy(stage, copied * kStepLength, products.rows);
    copied += products.parts;
  };
  Ring<Own::kStages, Readers::kBlock, decltype(copy)> ring(Own::kStageBytes, copy);

  const int x_pack = products.x_is_left ? left.pack() : right.pack();
  const Activation function = launch.op.prologue.activation.function;
  const bool in_registers = !Own::kIsLarge && products.x_is_left && launch.op.prologue.affine &&
                            (function == Activation::kRelu || function == Activation::kRelu6);
  const bool normalizes = launch.op.prologue.affine && !in_registers && x_pack * kVector < launch.op.shape.c;
  const Wide scale = normalizes ? Wide::load(launch.args[Port::kScale], x_pack) : Wide{},
             bias = normalizes ? Wide::load(launch.args[Port::kBias], x_pack) : Wide{};
  const auto apply_prologue = [&](unsigned stage, const core::ActivationStage& activation) {
    if (!normalizes) return;
    uint4* const own = products.x_is_left ? left.own(stage) : right.own(stage);
    constexpr int kAtOnce = Left::kSize > Own::kThreads ? 2 : 1;
    if (Own::kIsLarge && !products.x_is_left && activation.function == Activation::kRelu)
      return normalize_all<T, Own::kThreads, Right::kSize / Own::kThreads>(own, scale, bias,
                                                                           {Activation::kRelu});
#pragma unroll 1
    for (int at = 0; at < (products.x_is_left ? Left::kSize : Right::kSize); at += kAtOnce * Own::kThreads)
      normalize<T, Own::kThreads, kAtOnce>(own + at, scale, bias, activation);
  };

  const int first_left = (left_tile * products.left_packs + left_pack) * kVector,
            first_right = right_tile * Own::kRight + right_pack * kVector;
  const bool has_channels = left_pack < products.left_packs && first_right < products.right.packs * kVector &&
                            first_left < products.left.packs * kVector;
  const LeftPrologue<T> halves[] = {{launch, first_left, in_registers},
                                    {launch, first_left + 16, in_registers}};
  const auto same = [](uint4 left, int /*half*/) { return left; };
  [[maybe_unused]] const auto relu = [&](uint4 left, int half) {
    return halves[half].apply({Activation::kRelu}, left);
  };
  [[maybe_unused]] const auto relu6 = [&](uint4 left, int half) {
    return halves[half].apply({Activation::kRelu6}, left);
  };
  StaggeredPrologue prologue(ring, launch.op.prologue, Own::kIsLarge, apply_prologue);
  typename Own::Sums totals = {};
#pragma unroll 1
  for (int step = part; step < products.steps;) {
    const bool is_first = step == part;
    typename Own::Sums sums = {};
#pragma unroll 1
    for (int i = 0; i < Own::kRunSteps && step < products.steps; ++i, step += products.parts) {
      const unsigned stage = prologue.next();
      if (!has_channels) continue;
      if constexpr (Own::kIsLarge) {
        multiply<T, Own, false>(lefts, rights, stage, same, sums);
      } else if (in_registers && function == Activation::kRelu) {
        multiply<T, Own, false>(lefts, rights, stage, relu, sums);
      } else if (in_registers) {
        multiply<T, Own, false>(lefts, rights, stage, relu6, sums);
      } else if (launch.op.kind == core::OpKind::kProducts) {
        multiply<T, Own, true>(lefts, rights, stage, same, sums);
      } else {
        multiply<T, Own, false>(lefts, rights, stage, same, sums);
      }
    }
    if constexpr (Own::kIsLarge) {
      if (has_channels) store_part<Own>(products, launch, first_left, first_right, part, sums, !is_first);
    } else {
#pragma unroll
      for (int i = 0; i < 8 * (kColumnBlocks + 1); ++i)
        totals[i / 4 % 2][i / 8][i % 4] += sums[i / 4 % 2][i / 8][i % 4];
    }
  }
  if (!Own::kIsLarge && has_channels)
    store_part<Own>(products, launch, first_left, first_right, part, totals, false);
}

template <class T>
auto kernel_for(const Products& products) {
  if (products.shape == Products::kTall) return products_kernel<T, Block<Products::kTall>>;
  if (products.shape == Products::kFlat) return products_kernel<T, Block<Products::kFlat>>;
  return products_kernel<T, Block<Products::kLarge>>;
}

}  // namespace

void launch_products(const Products& products, const Launch& launch) {
  const Products::Block block = Products::block(products.shape);
  start_large(
      launch,
      launch.op.dtype == DType::kF16 ? kernel_for<__half>(products) : kernel_for<__nv_bfloat16>(products),
      {products.parts * products.left_tiles * products.right_tiles, block.threads(),
       block.stages() * block.stage_bytes()},
      products, launch);
}

}  // namespace twinfuse::native::pointwise
