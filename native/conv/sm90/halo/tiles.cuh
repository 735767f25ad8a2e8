// Where a tile lies, and its copies.
#pragma once

#include "native/conv/sm90/halo/layout.hpp"
#include "native/conv/sm90/hopper.cuh"

namespace twinfuse::native::hopper_halo {

using namespace hopper;

__device__ inline ChannelRange panel_of(const Layout& layout, const Box& box, int index) {
  return {index * layout.bundle, box.channels, min((index + 1) * layout.bundle, box.channels)};
}

// Of one copy.
__device__ inline int copied_bytes(const Layout& layout, const Box& box) {
  return box.pixels * 2 * layout.bundle;
}

class Tile {
 public:
  __device__ Tile(const Layout& layout, unsigned index)
      : layout_(layout),
        left_(layout.tiles_across.take_remainder(index) * layout.tile_columns),
        top_(layout.tiles_down.take_remainder(index) * layout.tile_rows),
        image_(index * layout.tile_images.value()) {}

  __device__ BoxCorner corner(const Box& box, int channel) const {
    return {channel, left_ + box.left, image_, top_ + box.top};
  }

  struct Pixel {
    int row;   // Of the tensor as [rows, channels]; negative unless it exists.
    bool own;  // Whether it lies in the tile's cells, and not in their border.
  };

  __device__ __forceinline__ Pixel pixel(const Box& box, int plane, unsigned index) const {
    const int across = box.pitch.take_remainder(index) + box.left;
    const unsigned n = image_ + layout_.tile_images.take_remainder(index);
    const int down = static_cast<int>(index) + box.top;
    const unsigned h = (top_ + down) * box.stride_h + (plane >> (box.stride_w - 1)),
                   w = (left_ + across) * box.stride_w + (plane & (box.stride_w - 1));
    const bool exists = index < box.lines && n < layout_.images && h < box.height && w < box.width;
    return {exists ? static_cast<int>((n * box.height + h) * box.width + w) : -1,
            static_cast<unsigned>(down) < layout_.tile_rows &&
                static_cast<unsigned>(across) < layout_.tile_columns};
  }

  // How far the target's tile reaches beyond its tensor. Where that is equal, the same pixels exist.
  __device__ int overhang(int plane) const {
    const Box& box = layout_.target;
    const int down = (top_ + layout_.tile_rows - 1) * box.stride_h + (plane >> (box.stride_w - 1)) + 1 -
                     box.height,
              across = (left_ + layout_.tile_columns - 1) * box.stride_w + (plane & (box.stride_w - 1)) + 1 -
                       box.width,
              images = image_ + static_cast<int>(layout_.tile_images.value()) - layout_.images;
    return max(down, 0) << 20 | max(across, 0) << 10 | max(images, 0);
  }

 private:
  const Layout& layout_;
  int left_, top_, image_;
};

// Which of a thread's pixels exist in a tile of the target. It seldom changes from one tile to the next.
class Existence {
 public:
  static constexpr int kWords = 8;

  // The whole warp must call it.
  __device__ __forceinline__ void update(const Layout& layout, const Tile& tile, int plane) {
    const int overhang = tile.overhang(plane), lane = threadIdx.x % 32;
    if (overhang == overhang_) return;
    overhang_ = overhang;
    count = 0;
#pragma unroll 1
    for (int first = 0; first < 32 * kWords; first += 32) {
      const unsigned word = __ballot_sync(~0U, tile.pixel(layout.target, plane, first + lane).row >= 0);
      count += __popc(word);
      advance();
      words_[kWords - 1] = word >> 2 * (lane % 4);
    }
  }

  struct OfBlock {
    unsigned bits;
    __device__ bool operator[](int i) const { return (bits & 1U << (i / 4 * 8 + i % 2)) != 0; }
  };
  // Of the first two Blocks; advancing leaves those behind.
  __device__ OfBlock of_block(int block) const { return {words_[0] >> 16 * block}; }
  __device__ __forceinline__ void advance() {
#pragma unroll
    for (int i = 0; i + 1 < kWords; ++i) words_[i] = words_[i + 1];
  }

  int count = 0;  // Of the whole tile.

 private:
  unsigned words_[kWords] = {};
  int overhang_ = -1;
};

// Products read a little beyond what the copies write, and need zeros there.
__device__ inline void clear_rest(std::byte* tile, const Layout& layout, const Box& box) {
  auto* const packs = reinterpret_cast<uint4*>(tile);
  const int copied = layout.bundle == kPanel ? box.pixels * kPanelRowBytes / 16 : 0;
  for (int i = copied + threadIdx.x; i < box.bytes / 16; i += blockDim.x) packs[i] = {};
}

}  // namespace twinfuse::native::hopper_halo
