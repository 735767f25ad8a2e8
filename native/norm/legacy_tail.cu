// Scale, bias, residual and ReLU, with a mask of the negative values in cudnnFusedOps' packing.
#include "native/common/pack.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {
namespace {

// A warp takes 4 rows of 64 channels, which is 8 words of the mask.
constexpr unsigned kGroup = 64, kLanesInRow = kGroup / kVector, kRowsInBlock = gpu::kThreads / kLanesInRow;
static_assert(kRowsInBlock == 32, "The mask's rows are padded to whole blocks.");

// Bit i of the low half moves to bit 2 * i.
__device__ unsigned spread(unsigned bits) {
  bits &= 0xffffU;
  bits = (bits | bits << 8) & 0x00ff00ffU;
  bits = (bits | bits << 4) & 0x0f0f0f0fU;
  bits = (bits | bits << 2) & 0x33333333U;
  return (bits | bits << 1) & 0x55555555U;
}

// A thread keeps to kVector channels: one Pack, or as many Packs of one.
template <class P>
__global__ void __launch_bounds__(gpu::kThreads) legacy_tail_kernel(Launch launch, unsigned rows) {
  const core::Args& args = launch.args;
  const auto channels = static_cast<unsigned>(launch.op.shape.c);
  const unsigned first = blockIdx.x * kGroup + threadIdx.x % kLanesInRow * kVector, lane = threadIdx.x % 32;
  const auto coefficient = [&](Port port, unsigned c, float absent) {
    if (args[port] == nullptr || c >= channels) return absent;
    return launch.op.half_scale ? static_cast<float>(args.as<__half>(port)[c]) : args.as<float>(port)[c];
  };
  float scale[kVector], bias[kVector], z_scale[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    scale[i] = coefficient(Port::kScale, first + i, 1);
    z_scale[i] = coefficient(Port::kZScale, first + i, 1);
    bias[i] = coefficient(Port::kBias, first + i, 0) + coefficient(Port::kZBias, first + i, 0);
  }

  // Every thread of a block makes the same number of rounds, as the votes need.
  for (unsigned top = blockIdx.y * kRowsInBlock; top < rows; top += gridDim.y * kRowsInBlock) {
    const unsigned row = top + threadIdx.x / kLanesInRow;
    unsigned negative = 0;
#pragma unroll
    for (int at = 0; at < kVector; at += P::kSize) {
      if (row >= rows || first + at >= channels) continue;
      const unsigned index = (row * channels + first + at) / P::kSize;
      const P x = P::load(args[Port::kX], index);
      const P z = args[Port::kZ] != nullptr ? P::load(args[Port::kZ], index) : P{};
      P::of([&](int i) {
        const float value = fmaf(z[i], z_scale[at + i], fmaf(x[i], scale[at + i], bias[at + i]));
        negative |= (value < 0 ? 1U : 0U) << (at + i);
        return launch.op.has_relu() ? core::relu(value) : value;
      }).store(args[Port::kY], index);
    }

    // Lane 4 * pair + k writes word k of that pair of rows, in which each thread has channels k and k + 4.
    unsigned low = 0, high = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const unsigned lows = __ballot_sync(~0U, negative >> k & 1U);
      const unsigned highs = __ballot_sync(~0U, negative >> (k + 4) & 1U);
      low = lane % 4 == k ? lows : low;
      high = lane % 4 == k ? highs : high;
    }
    if (lane < 8) {
      const unsigned pair = lane / 4;
      const std::int64_t position = core::mask_position(core::Gate::kLegacyWords, rows, channels,
                                                        row + 2 * pair, blockIdx.x * kGroup + lane % 4);
      args.as<std::uint32_t>(Port::kMask)[position / 32] =
          spread(low >> 16 * pair) | spread(high >> 16 * pair) << 1;
    }
  }
}

}  // namespace

void launch_legacy_tail(const Launch& launch) {
  const auto rows = static_cast<unsigned>(launch.op.shape.rows());
  const auto across = static_cast<unsigned>((launch.op.shape.c + kGroup - 1) / kGroup);
  const unsigned room = launch.hardware.multiprocessors * kMostBlocksPerMultiprocessor;
  const unsigned down = gpu::blocks_for(std::int64_t{rows} * kLanesInRow, std::max(room / across, 1U));
  with_pack(launch.op, [&](auto pack) {
    start(launch, legacy_tail_kernel<decltype(pack)>, dim3(across, down), launch, rows);
  });
}

}  // namespace twinfuse::native
