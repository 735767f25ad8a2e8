// How the stem's convolutions walk over their output, and bring the input under each tile to shared memory.
// Pixels of 2 or 6 bytes cannot be copied asynchronously one by one. So whole rows are copied as they lie,
// while the tile before is computed, and are then spread out to four channels a pixel.
#pragma once

#include "native/common/divisor.hpp"
#include "native/common/mma.cuh"
#include "native/common/pack.cuh"
#include "native/stem/kernels.hpp"

namespace twinfuse::native::stem {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kResidentBlocks = 2;  // While one spreads or stores, the other has the tensor cores.
inline constexpr int kTileSide = 16;       // In output pixels.
inline constexpr int kTileChannels = 64;   // Of the output. blockIdx.y says which.

inline constexpr int kPatchSide = (kTileSide - 1) * kStemStride + kStemFilter;
inline constexpr int kMostPitch = kPatchSide + 15;
inline constexpr int kRawPitch = (kPatchSide + 1) * kStemChannels + kVector;

struct Patch {
  alignas(16) unsigned short raw[kPatchSide][kRawPitch];  // Each row from a 16-byte boundary of x.
  alignas(16) uint2 slots[kPatchSide * kMostPitch];       // One pixel each; zero in the padding.
};

// Slot j of a row holds the pixel j / 2 * pair_step + j % 2. So a pair_step of 1 holds each pixel twice.
struct PatchShape {
  int rows, slots, pitch, pair_step;
};

struct Tile {
  int image, row, column;  // Of its first output pixel.
};

inline unsigned tiles_along(std::int64_t pixels) { return (pixels + kTileSide - 1) / kTileSide; }

inline dim3 grid_for(const core::Geometry& g, int multiprocessors, int resident = kResidentBlocks) {
  const std::int64_t slices = (g.k + kTileChannels - 1) / kTileChannels;
  const std::int64_t tiles = g.n * tiles_along(g.p()) * tiles_along(g.q());
  return dim3(std::clamp<std::int64_t>(multiprocessors * resident / slices, 1, tiles), slices);
}

struct Tiling {
  Tiling(const Launch& launch, const PatchShape& patch_shape) : Tiling(launch.op.shape, patch_shape) {
    x = launch.args.as<unsigned short>(Port::kX);
  }

  const unsigned short* x = nullptr;
  int h, w, c, k, p, q, r, s, stride_h, stride_w, pad_top, pad_left;
  unsigned x_elements, down, across, count;
  PatchShape shape;
  Divisor row_slots, row_chunks;

  __device__ Tile tile(unsigned index) const {
    const unsigned line = index / across;
    return {static_cast<int>(line / down), static_cast<int>(line % down * kTileSide),
            static_cast<int>(index % across * kTileSide)};
  }

  // Starts filling patch.raw.
  __device__ void fetch(const Tile& tile, Patch& patch) const {
    const unsigned origin = first_element(tile);
    for (unsigned item = threadIdx.x; item < shape.rows * row_chunks.value(); item += kThreads) {
      const unsigned row = row_chunks.quotient(item), offset = (item - row * row_chunks.value()) * kVector;
      const unsigned from = (origin + row * w * c) / kVector * kVector + offset;
      if (!inside(top(tile) + row, h) || from >= x_elements) continue;
      unsigned short* to = &patch.raw[row][offset];
      if (from + kVector <= x_elements) {
        start_copy(to, x + from);
      } else {
#pragma unroll 1
        for (unsigned i = 0; from + i < x_elements; ++i) to[i] = x[from + i];
      }
    }
  }

  // Fills patch.slots from patch.raw.
  __device__ void spread(const Tile& tile, Patch& patch) const {
    constexpr int kInFlight = 4;
    const unsigned origin = first_element(tile), items = shape.rows * row_slots.value();
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < items; first += kInFlight * kThreads) {
      unsigned values[kInFlight][kStemChannels], to[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const unsigned item = first + u * kThreads, row = row_slots.quotient(item);
        const unsigned slot = item - row * row_slots.value(), column = slot / 2 * shape.pair_step + slot % 2;
        const bool real = (item < items) & inside(top(tile) + row, h) & inside(left(tile) + column, w);
        const unsigned short* from =
            patch.raw[0] + row * kRawPitch + (origin + row * w * c) % kVector + column * c;
#pragma unroll
        for (int i = 0; i < kStemChannels; ++i) values[u][i] = real & (i < c) ? from[i] : 0;
        to[u] = row * shape.pitch + slot;
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const uint2 pixel{values[u][0] + (values[u][1] << 16), values[u][2] + (values[u][3] << 16)};
        if (first + u * kThreads < items) patch.slots[to[u]] = pixel;
      }
    }
  }

 private:
  Tiling(const core::Geometry& g, const PatchShape& patch_shape)
      : h(g.h),
        w(g.w),
        c(g.c),
        k(g.k),
        p(g.p()),
        q(g.q()),
        r(g.r),
        s(g.s),
        stride_h(g.stride_h),
        stride_w(g.stride_w),
        pad_top(g.pad_top),
        pad_left(g.pad_left),
        x_elements(g.rows() * g.c),
        down(tiles_along(p)),
        across(tiles_along(q)),
        count(g.n * down * across),
        shape(patch_shape),
        row_slots(shape.slots),
        row_chunks((columns() * c + 2 * (kVector - 1)) / kVector) {}

  int columns() const { return (shape.slots - 1) / 2 * shape.pair_step + (shape.slots - 1) % 2 + 1; }

  // These wrap around in the padding above and to the left, so one comparison tests both ends.
  __device__ unsigned top(const Tile& tile) const { return tile.row * stride_h - pad_top; }
  __device__ unsigned left(const Tile& tile) const { return tile.column * stride_w - pad_left; }
  __device__ unsigned first_element(const Tile& tile) const {
    return ((tile.image * h + top(tile)) * w + left(tile)) * c;
  }
  __device__ static bool inside(unsigned position, unsigned size) { return position < size; }
};

template <class Shared>
void launch_tiles(void (*kernel)(Tiling, Launch), dim3 grid, const PatchShape& shape, const Launch& launch) {
  start_large(launch, kernel, {grid, kThreads, sizeof(Shared)}, Tiling(launch, shape), launch);
}

}  // namespace twinfuse::native::stem
