// How the stem's weight gradient comes by its tiles of dy. In a Block, a thread has 2 x 2 neighbouring pixels
// for each of its two channels. That is just what 2 x 2 windows of a stem_pool send their gradients to.
#pragma once

#include "native/common/producers.cuh"
#include "native/stem/sm90/patch.cuh"

namespace twinfuse::native::hopper_stem {

template <class T, Source kSource>
class GradientTiles {
  static constexpr bool kApplies = kSource != Source::kStored, kUnpools = kSource == Source::kPooledNorm;
  static constexpr int kBlocks = kLines / 2, kWindowBytes = kPooledLines * kPooledColumns * kPanelRowBytes;
  // A stage has dy; or else the norm's x, and then its dy and any argmax.
  static constexpr int kDyAt = kTileBytes, kArgmaxAt = kDyAt + kWindowBytes;

 public:
  static constexpr int kStageBytes = kTileBytes + (kUnpools   ? 2 * kWindowBytes
                                                   : kApplies ? kTileBytes
                                                              : 0),
                       kStages = kUnpools ? 2 : 3;

  __device__ explicit GradientTiles(const Stem& stem) : stem_(stem) {
#pragma unroll
    for (int i = 0; i < 2 && kApplies; ++i) {
      const int c =
          min(static_cast<int>(blockIdx.y) * kPanel + own_channel() + 8 * i, stem.norm.channels - 1);
      channels_[i] = {stem.norm.constants[0][c], stem.norm.constants[1][c], stem.norm.constants[2][c]};
      if (!kUnpools) continue;
      channels_[i].mean = stem.mean[c];
      channels_[i].scale = stem.gamma[c] * stem.invstd[c];
      channels_[i].beta = stem.beta[c];
    }
  }

  __device__ __forceinline__ void copy(Address stage, Mbarrier done, BoxCorner at) const {
    load(stage, kApplies ? stem_.norm_x : stem_.output, done, at);
    if (kApplies)
      load(stage + kDyAt, stem_.norm_dy, done, kUnpools ? BoxCorner{at.c, at.w / 2, at.n, at.h / 2} : at);
    if (kUnpools) load(stage + kArgmaxAt, stem_.argmax, done, {at.c / 2, at.w / 2, at.n, at.h / 2});
  }

  __device__ __forceinline__ void read(Address stage, BoxCorner at, Block (&blocks)[kBlocks]) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) blocks[i].load_transposed(own_block(stage) + i * kBlockBytes);
    if constexpr (kApplies) {
      Windows above[2];
#pragma unroll
      for (int c = 0; c < 2 && kUnpools; ++c) above[c] = Windows(stage, 0, c);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        Block dy;
        if (!kUnpools) dy.load_transposed(own_block(stage + kDyAt) + i * kBlockBytes);
#pragma unroll
        for (int c = 0; c < 2 && kUnpools; ++c) {
          const Windows below(stage, i + 1, c), &own = above[c];
          dy.pairs[c] = narrow<T>(own.share(0, 4), own.share(0, 5) + own.share(1, 3));
          dy.pairs[c + 2] =
              narrow<T>(own.share(0, 7) + below.share(0, 1),
                        own.share(0, 8) + own.share(1, 6) + below.share(0, 2) + below.share(1, 0));
          above[c] = below;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 g = widen<T>(dy.pairs[j]), x = widen<T>(blocks[i].pairs[j]);
          blocks[i].pairs[j] = narrow<T>(channels_[j % 2].apply(g.x, x.x), channels_[j % 2].apply(g.y, x.y));
        }
      }
      if (at.h + kLines > stem_.p || at.w + kColumns > stem_.q) clear_overhang(at, blocks);
      if (stem_.norm.result == nullptr) return;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) blocks[i].store_transposed(own_block(stage) + i * kBlockBytes);
    }
  }

  // The norm's result, if that is wanted. By one thread, once all have read the stage.
  __device__ void write(Address stage, BoxCorner at) const {
    if (!kApplies || stem_.norm.result == nullptr) return;
    store(stem_.output, stage, at);
    wait_for_stores();
  }

 private:
  __device__ __forceinline__ void clear_overhang(BoxCorner at, Block (&blocks)[kBlocks]) const {
    const int columns = stem_.q - at.w - static_cast<int>(threadIdx.x % 4) * 2;
    const std::uint32_t existing = columns > 1 ? ~0U : columns > 0 ? 0xffffU : 0;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) blocks[i / 4].pairs[i % 4] &= at.h + i / 2 < stem_.p ? existing : 0;
  }

  struct Channel {
    float of_dy, of_x, constant, mean = 0, scale = 0, beta = 0;

    __device__ __forceinline__ float apply(float g, float x) const {
      return bn_applied(kUnpools && fmaf(x - mean, scale, beta) <= 0 ? 0 : g, x, of_dy, of_x, constant);
    }
  };

  // Two neighbours in one line of the pooled tile. Those beyond the image have a gradient of zero.
  class Windows {
   public:
    Windows() = default;
    __device__ __forceinline__ Windows(Address stage, int line, int second_channel) {
      const int c = own_channel() + 8 * second_channel;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = threadIdx.x % 4 + i, skipped = line * kPooledColumns * kPanelRowBytes;
        const auto* const dy = pointer_to<T>(stage + swizzled(column, c / 8)) + c % 8;
        const auto* const argmax = pointer_to<std::uint8_t>(stage + swizzled(column, c / 16)) + c % 16;
        dy_[i] = static_cast<float>(dy[(kDyAt + skipped) / 2]);
        argmax_[i] = argmax[kArgmaxAt + skipped];
      }
    }

    __device__ float share(int window, unsigned tap) const {
      return argmax_[window] == tap ? dy_[window] : 0;
    }

   private:
    float dy_[2];
    unsigned argmax_[2];
  };

  const Stem& stem_;
  Channel channels_[2];
};

}  // namespace twinfuse::native::hopper_stem
