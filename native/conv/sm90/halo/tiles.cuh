// Where a tile lies, and its copies.
#pragma once

#include "native/conv/sm90/halo/layout.hpp"
#include "native/conv/sm90/hopper.cuh"

namespace twinfuse::native::hopper_halo {

using namespace hopper;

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

 private:
  const Layout& layout_;
  int left_, top_, image_;
};

// Products read a little beyond what the copies write, and need zeros there.
__device__ inline void clear_end(std::byte* tile, const Box& box) {
  auto* const packs = reinterpret_cast<uint4*>(tile);
  for (int i = box.pixels * kPanelRowBytes / 16 + threadIdx.x; i < box.bytes / 16; i += blockDim.x) packs[i] = {};
}

}  // namespace twinfuse::native::hopper_halo
