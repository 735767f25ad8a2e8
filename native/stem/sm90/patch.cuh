// The input under a tile. Each line has a row of 16 bytes for each output pixel: the first two taps under
// that, with four channels each. Its other taps are rows of the pixels to its right, so products read the
// patch as it lies.
#pragma once

#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/pipeline.cuh"
#include "native/stem/sm90/kernels.hpp"

namespace twinfuse::native::hopper_stem {

using namespace hopper;

__device__ inline BoxCorner corner_of(const Stem& stem, unsigned tile) {
  const int across = stem.tiles_across.take_remainder(tile), down = stem.tiles_down.take_remainder(tile);
  return {static_cast<int>(blockIdx.y) * kPanel, across * kColumns, static_cast<int>(tile), down * kLines};
}

// Which of a thread's elements of a Block exist. That has two lines of the tile.
struct Inside {
  int lines, columns;
  __device__ bool operator[](int i) const {
    return i / 4 < lines && static_cast<int>(threadIdx.x % 4) * 2 + i % 2 < columns;
  }
};

// Pixels of 2 or 6 bytes suit no asynchronous copy, so they wait in registers while the tile before is
// computed.
template <int kSide>
class Patch {
 public:
  static constexpr int kOwnRows = kSide == kSmallSide ? 3 : 4;
  using Rows = uint4[kOwnRows * kWarpgroup];

  __device__ explicit Patch(const Stem& stem) : stem_(stem), g_(stem.launch.op.shape) {}

  // From an output pixel's row to that of the pixel below, and to that of its next two taps.
  __device__ unsigned next_line() const { return g_.stride_h * stem_.pitch.value(); }
  __device__ unsigned next_taps() const { return g_.stride_w == 1 ? 2 : 1; }

  __device__ __forceinline__ void fetch(int tile) {
    const BoxCorner corner = corner_of(stem_, tile);
    const auto height = static_cast<unsigned>(g_.h), width = static_cast<unsigned>(g_.w);
    const auto channels = static_cast<int>(g_.c);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      unsigned line = i * kWarpgroup + threadIdx.x;
      // These wrap around in the padding above and to the left, so one comparison tests both ends.
      const unsigned w = (corner.w + stem_.pitch.take_remainder(line)) * g_.stride_w - g_.pad_left,
                     h = corner.h * g_.stride_h + line - g_.pad_top;
#pragma unroll
      for (int tap = 0; tap < 2; ++tap) {
        const int wanted =
            tile < stem_.tiles && line < stem_.lines && h < height && w + tap < width ? channels : 0;
        const std::uint16_t* const pixel = stem_.launch.args.as<std::uint16_t>(Port::kX) +
                                           ((corner.n * height + h) * width + w + tap) * channels;
#pragma unroll
        for (int c = 0; c < kStemChannels; ++c)
          values_[i][tap * kStemChannels + c] = c < wanted ? pixel[c] : 0;
      }
    }
  }

  __device__ __forceinline__ void store(Rows& rows) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (unsigned& value : values_[i])
        asm volatile("" : "+r"(value));  // Or it would wait for them earlier.
      const auto pair = [&](int j) { return __byte_perm(values_[i][2 * j], values_[i][2 * j + 1], 0x5410); };
      rows[i * kWarpgroup + threadIdx.x] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

 private:
  const Stem& stem_;
  const core::Geometry& g_;
  unsigned values_[kOwnRows][2 * kStemChannels];
};

}  // namespace twinfuse::native::hopper_stem
