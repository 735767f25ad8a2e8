// The filter stays in registers as the left factor. One step of the product takes four taps of one of its
// rows.
#include "native/stem/sm90/patch.cuh"

namespace twinfuse::native::hopper_stem {
namespace {

template <int kSide>
struct Shared {
  alignas(1024) std::byte results[2][kTileBytes];
  typename Patch<kSide>::Rows patch;
};

__device__ __forceinline__ Block filter_block(const Launch& launch, int r, int first_s) {
  const core::Geometry& g = launch.op.shape;
  const auto channels = static_cast<int>(g.c);
  Block block;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int k = blockIdx.y * kPanel + own_channel() + i / 2 % 2 * 8,
              term = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const int s = first_s + term / kStemChannels, c = term % kStemChannels;
    const bool exists = k < g.k && r < g.r && s < g.s && c < channels;
    const unsigned value =
        exists ? launch.args.as<std::uint16_t>(Port::kW)[((k * g.r + r) * g.s + s) * channels + c] : 0;
    block.pairs[i / 2] |= value << i % 2 * 16;
  }
  return block;
}

template <class T, int kSide>
__global__ void __launch_bounds__(kWarpgroup, resident_blocks(kSide))
    forward_kernel(const __grid_constant__ Stem stem) {
  constexpr int kRowSteps = (kSide + 1) / 4, kPixels = kLines * kColumns;
  using Factor = WgmmaDescriptor<Sum::kAlongRows>;
  auto& shared = shared_memory<Shared<kSide>>();
  Patch<kSide> patch(stem);
  patch.fetch(blockIdx.x);
  Block filter[kSide * kRowSteps];
#pragma unroll
  for (int i = 0; i < kSide * kRowSteps; ++i)
    filter[i] = filter_block(stem.launch, i / kRowSteps, i % kRowSteps * 4);
  const Factor::Pieces pixels{address_of(shared.patch), patch.next_taps(), patch.next_line()};
  ChannelStatistics<T> statistics;
#pragma unroll 1
  for (int tile = blockIdx.x, buffer = 0; tile < stem.tiles; tile += stem.parts, buffer ^= 1) {
    patch.store(shared.patch);
    if (threadIdx.x == 0) wait_for_stores<1>();
    proxy_fence();
    __syncthreads();
    patch.fetch(tile + stem.parts);
    float sums[kPixels / 2];
    pin(filter);
    pin(sums);
    run_products<kSide * kRowSteps>([&](int i) {
      const unsigned skipped = i / kRowSteps * stem.pitch.value() + i % kRowSteps * 2 * patch.next_taps();
      wgmma<T, kPixels>(sums, filter[i], Factor(pixels, skipped), i > 0);
    });
    await_products();
    pin(sums);

    const BoxCorner corner = corner_of(stem, tile);
    const int lines = min(stem.p - corner.h, kLines), columns = min(stem.q - corner.w, kColumns);
    const Address result = address_of(shared.results[buffer]);
#pragma unroll
    for (int i = 0; i < kPixels / 16; ++i) {
      const Block values = Block::of<T>(sums + 8 * i);
      if (i == 0) statistics.begin_tile(values, Inside{lines, columns});
      statistics.add(values, Inside{lines - 2 * i, columns});
      values.store_transposed(own_block(result) + i * kBlockBytes);
    }
    proxy_fence();
    __syncthreads();
    if (threadIdx.x == 0) store(stem.output, result, corner);
    __syncwarp();
    statistics.end_tile(lines * columns);
  }
  if (threadIdx.x == 0) wait_for_stores();
  statistics.store(stem.launch.workspace, blockIdx.x,
                   {static_cast<int>(blockIdx.y) * kPanel, static_cast<int>(stem.launch.op.shape.k)});
}

template <int kSide>
void launch_with(const Stem& stem) {
  const bool half = stem.launch.op.dtype == DType::kF16;
  start_large(stem.launch, half ? forward_kernel<__half, kSide> : forward_kernel<__nv_bfloat16, kSide>,
              {dim3(stem.parts, stem.slabs), kWarpgroup, sizeof(Shared<kSide>)}, stem);
}

}  // namespace

void launch_forward(const Stem& stem) {
  (stem.side == kSmallSide ? launch_with<kSmallSide> : launch_with<kLargeSide>)(stem);
}

}  // namespace twinfuse::native::hopper_stem
