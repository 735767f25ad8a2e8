// What both halo kernels do with tiles: find their pixels, load them, and apply the prologue.
#pragma once

#include "native/common/mma.cuh"
#include "native/common/stages.cuh"
#include "native/conv/halo/layout.hpp"

namespace twinfuse::native::halo {

static_assert(kWarps * 32 == gpu::kThreads);

// The kernels' argument. A thread keeps to one Pack of the source's slab, and to one of the target's.
struct Work {
  Work(const Layout& tiles, const Launch& call)
      : layout(tiles), launch(call), source(columns_of(tiles.source)), target{columns_of(tiles.target)} {}

  Columns columns_of(const Box& box) const {
    return Columns(box.row_packs, layout.slab_bundles * box.bundle_packs);
  }

  Layout layout;
  Launch launch;
  Columns source;
  Sweep target;
};

inline void launch_halo(void (*kernel)(Work), const Layout& layout, const Launch& launch) {
  start_large(launch, kernel,
              {dim3(layout.parts, layout.slabs, layout.job_blocks), gpu::kThreads, layout.shared_bytes},
              Work(layout, launch));
}

__device__ inline uint4* shared_packs() { return &shared_memory<uint4>(); }

// The last slab may have fewer than the others.
__device__ inline int bundles_of_block(const Layout& layout) {
  return min(layout.slab_bundles, layout.bundles - static_cast<int>(blockIdx.y) * layout.slab_bundles);
}

struct Job {
  __device__ Job(const Layout& layout, unsigned index)
      : first_pack(layout.jobs_across.take_remainder(index) * layout.job_packs),
        down(layout.jobs_down.take_remainder(index)),
        bundle(index) {}

  int first_pack;  // Of the bundle's target.
  int down;        // The phase, or which of the chunks.
  int bundle;      // In the slab.
};

// Of the filter's element between a channel of x and one of y. Negative if they are in different groups.
__device__ inline int filter_index(const Layout& layout, unsigned c, unsigned k, int tap) {
  const unsigned inner = layout.group_c.take_remainder(c);
  const bool joined = tap != kNoTap && c == layout.group_k.quotient(k);
  return joined ? static_cast<int>((k * layout.taps + tap) * layout.group_c.value() + inner) : -1;
}

// Where each cell's window starts in the source. Cells beyond the last repeat the first.
__device__ inline const std::uint16_t* list_places(const Layout& layout) {
  auto* const places = reinterpret_cast<std::uint16_t*>(shared_packs() + layout.places_at);
  const Box& box = layout.source;
  for (int cell = threadIdx.x; cell < layout.cells; cell += gpu::kThreads) {
    unsigned image = cell;
    const unsigned column = layout.tile_columns.take_remainder(image),
                   row = layout.tile_rows.take_remainder(image);
    places[cell] = image < layout.tile_images.value()
                       ? image * box.image_pitch + row * box.down.pitch + column * box.across.pitch
                       : 0;
  }
  return places;
}

class Tile {
 public:
  struct Pixel {
    bool exists;
    unsigned row;  // Of the tensor as [rows, channels]; zero unless it exists.
    int place;
  };

  __device__ Tile(const Layout& layout, const Box& box, unsigned index)
      : box_(box),
        images_(layout.images),
        left_(layout.tiles_across.take_remainder(index) * box.across.step + box.across.first),
        top_(layout.tiles_down.take_remainder(index) * box.down.step + box.down.first),
        image_(index * layout.tile_images.value()) {}

  __device__ __forceinline__ Pixel operator[](unsigned index) const {
    const int across = box_.across.length.take_remainder(index),
              down = box_.down.length.take_remainder(index);
    const unsigned n = image_ + index, h = top_ + down, w = left_ + across, height = box_.down.size,
                   width = box_.across.size;
    const bool exists = n < images_ && h < height && w < width;
    return {exists, exists ? (n * height + h) * width + w : 0,
            static_cast<int>(index) * box_.image_pitch + box_.down.place(down) + box_.across.place(across)};
  }

  // What lies outside the tensor becomes zero.
  __device__ __forceinline__ void start_load(const Columns& columns, const void* tensor, uint4* to) const {
    if (!columns.has_pack()) return;
    const uint4* const from = static_cast<const uint4*>(tensor) + columns.pack();
    to += columns.lane();
#pragma unroll 2
    for (int index = columns.slot(); index < box_.pixels; index += columns.slots) {
      const Pixel pixel = (*this)[index];
      start_copy(to + pixel.place, from + pixel.row * columns.packs, pixel.exists);
    }
  }

  // On what this thread has loaded. The padding stays zero.
  template <class T>
  __device__ __forceinline__ void apply_prologue(const Columns& columns, const Launch& launch,
                                                 uint4* tile) const {
    using P = Pack<T, kVector>;
    if (!launch.op.prologue.affine || !columns.has_pack()) return;
    const auto scale = Pack<float, kVector>::load(launch.args[Port::kScale], columns.pack()),
               bias = Pack<float, kVector>::load(launch.args[Port::kBias], columns.pack());
    tile += columns.lane();
#pragma unroll 1
    for (int index = columns.slot(); index < box_.pixels; index += columns.slots) {
      const Pixel pixel = (*this)[index];
      const P result = normalized(P::load(tile, pixel.place), scale, bias, launch.op.prologue.activation);
      if (pixel.exists) result.store(tile, pixel.place);
    }
  }

 private:
  const Box& box_;
  unsigned images_;
  int left_, top_, image_;
};

}  // namespace twinfuse::native::halo
