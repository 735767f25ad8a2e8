// The end of a weight gradient: a block adds up its warps that have the same slab, and stores the part. A
// second launch adds up the parts.
#pragma once

#include "native/conv/lines/strip.cuh"
#include "native/conv/partial_products.cuh"
#include "native/conv/team_sums.cuh"

namespace twinfuse::native::lines {

// A thread's, for each tap, bundle and half of x's channels. The rows are dy's channels.
using Gradient = float[kTaps][kSlabBundles][2][4];

// One bundle of each warp: for each of dy's channels, the taps and x's channels. The padding spreads the rows
// over all banks.
using SharedBundle = float[kWarps][kBundle][kTaps * kBundle + 8];

// Neighbouring threads store neighbouring Packs. Products of channels from different groups are dropped.
template <int kWidth, int kPieces>
__device__ __forceinline__ void add_warps(const Work& work, unsigned first_channel, unsigned part) {
  using P = Pack<float, kWidth>;
  constexpr int kApart = kWarps / kPieces;
  const SharedBundle& shared = shared_memory<SharedBundle>();
  const unsigned warp = threadIdx.x / 32, group = work.layout.group.value(),
                 channels = work.layout.packs * kVector,
                 count = min(channels - min(first_channel, channels), kBundle) * kTaps * group;
  float* const to = static_cast<float*>(work.launch.workspace) +
                    (std::size_t{part} * channels + first_channel) * kTaps * group;
#pragma unroll 2
  for (unsigned i = (warp / kApart * 32 + threadIdx.x % 32) * kWidth; i < count; i += 32 * kWidth * kPieces) {
    const unsigned inner = i & (group - 1), row = i >> __popc(group - 1), k = row / kTaps,
                   column = row % kTaps * kBundle + (k & ~(group - 1)) + inner;
    P total = P::load(shared[warp % kApart][k], column / kWidth);
#pragma unroll
    for (int piece = 1; piece < kPieces; ++piece)
      total += P::load(shared[warp % kApart + piece * kApart][k], column / kWidth);
    total.store(to, i / kWidth);
  }
}

template <int kPieces = 1>
__device__ __forceinline__ void add_warps(const Work& work, unsigned first_channel, unsigned piece) {
  if constexpr (kPieces < kWarps) {
    if (work.layout.block_pieces > kPieces) return add_warps<2 * kPieces>(work, first_channel, piece);
  }
  const unsigned part = piece / kPieces;
  if (part * kPieces >= work.layout.pieces) return;
  work.layout.group.value() >= Quad::kSize ? add_warps<Quad::kSize, kPieces>(work, first_channel, part)
                                           : add_warps<1, kPieces>(work, first_channel, part);
}

__device__ __forceinline__ void store_in_filter_order(const Work& work, const Gradient& gradient) {
  const Share share(work.layout);
  const unsigned lane = threadIdx.x % 32;
  auto& own = shared_memory<SharedBundle>()[threadIdx.x / 32];
#pragma unroll 1
  for (int bundle = 0; bundle < kSlabBundles; ++bundle) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kTaps; ++i) {
      // Registers need a constant index.
      const auto value = [&](int j) {
        return bundle == 0 ? gradient[i / 4][0][i / 2 % 2][i % 2 * 2 + j]
                           : gradient[i / 4][1][i / 2 % 2][i % 2 * 2 + j];
      };
      Pack<float, 2>::of(value).store(own[i % 2 * 8 + lane / 4], i / 2 * 4 + lane % 4);
    }
    __syncthreads();
    add_warps(work, share.first_channel(bundle), share.piece);
  }
}

// With Layout::keeps_register_order. A team is the two warps of a piece.
inline constexpr int kThreadQuads = sizeof(Gradient) / sizeof(Quad);
using RegisterOrder = TeamSums<kPairedPieces, kThreadQuads>;

// Puts a Quad of such parts into dw.
template <class T>
struct Scatter {
  __device__ void write(unsigned quad, const Quad& total) const {
    const unsigned lane = quad % 32, own = quad / 64 % kThreadQuads, tap = own / 4,
                   slab = quad / RegisterOrder::kPartQuads * 2 + quad / 32 % 2,
                   k = (slab * kSlabBundles + own / 2 % 2) * kBundle + lane / 4,
                   c = own % 2 * 8 + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Pack<T, 2>::of([&](int j) {
        return total[2 * i + j];
      }).store(dw, (((k + 8 * i) * kTaps + tap) * kBundle + c) / 2);
    }
  }

  void* dw;
};

inline constexpr int kPartSharedBytes = std::max<int>(sizeof(SharedBundle), RegisterOrder::kSharedBytes);

__device__ __forceinline__ void store_part(const Work& work, const Gradient& gradient) {
  if (!work.layout.keeps_register_order) return store_in_filter_order(work, gradient);
  RegisterOrder::store([&](int i) { return Quad::of(gradient[i / 4][i / 2 % 2][i % 2]); },
                       work.launch.workspace);
}

template <class T>
void add_stored_parts(const Layout& layout, const Launch& launch) {
  if (!layout.keeps_register_order) return add_partial_products(launch, layout.parts(), false);
  add_parts(launch, layout.parts(), layout.blocks_down * RegisterOrder::kPartQuads,
            Scatter<T>{launch.args[Port::kDw]});
}

}  // namespace twinfuse::native::lines
