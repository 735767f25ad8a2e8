// A convolution's input as a matrix: a row for each output pixel, holding the [r, s, c / groups] values under
// the filter. It is made a tile of rows at a time, so that it stays in the cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/op.hpp"
#include "reference/call.hpp"
#include "reference/gemm.hpp"

namespace twinfuse::reference {

inline std::int64_t patch_size(const core::Geometry& g) { return g.c / g.groups * g.r * g.s; }

// Even the largest patches get enough rows to repay Eigen's packing of the filter.
inline std::int64_t tile_rows(const core::Geometry& g) {
  constexpr std::int64_t kTileElements = 1 << 15;
  return std::clamp<std::int64_t>(kTileElements / patch_size(g) / 8 * 8, 96, 512);
}

// Output pixels [first, first + rows), counted through the whole batch, for one group of channels.
struct Tile {
  std::int64_t first, rows, group;
};

template <class T>
class Patches {
 public:
  explicit Patches(const core::Geometry& g) : g_(g), values_(make_scratch<T>(tile_rows(g) * patch_size(g))) {}

  Matrix<T> matrix(const Tile& tile) { return {values_.get(), tile.rows, patch_size(g_), patch_size(g_)}; }

  // Fills the matrix from `input`, with zeros for padding.
  Matrix<const T> gather(const Tile& tile, const T* input) {
    for_each_run(
        tile, [=](T* patch, std::int64_t at, std::int64_t count) { std::copy_n(input + at, count, patch); },
        [](T* patch, std::int64_t count) { std::fill_n(patch, count, T{0}); });
    return {values_.get(), tile.rows, patch_size(g_), patch_size(g_)};
  }

  // Adds each value of the matrix to the element of `input` that it stands for.
  void scatter(const Tile& tile, T* input) {
    const auto add = [=](const T* patch, std::int64_t at, std::int64_t count) {
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) input[at + i] += patch[i];
    };
    for_each_run(tile, add, [](T*, std::int64_t) {});
  }

 private:
  // Divides the matrix into runs: inside(patch, offset in the input, count) or padding(patch, count).
  template <class Inside, class Padding>
  void for_each_run(const Tile& tile, const Inside& inside, const Padding& padding) {
    const core::Geometry g = g_;
    const std::int64_t height = g.p(), width = g.q(), channels = g.c / g.groups, line = g.s * channels;
    const bool adjacent_taps = g.groups == 1 && g.dilation_w == 1;
    std::int64_t n = tile.first / width / height, p = tile.first / width % height, q = tile.first % width;
    T* patch = values_.get();
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      const std::int64_t left = q * g.stride_w - g.pad_left;
      const bool one_run = adjacent_taps && left >= 0 && left + g.s <= g.w;
      for (std::int64_t r = 0; r < g.r; ++r, patch += line) {
        const std::int64_t h = p * g.stride_h - g.pad_top + r * g.dilation_h;
        const std::int64_t start = (n * g.h + h) * g.w * g.c + tile.group * channels;
        if (h < 0 || h >= g.h) {
          padding(patch, line);
        } else if (one_run) {
          inside(patch, start + left * g.c, line);
        } else {
          for (std::int64_t s = 0, w = left; s < g.s; ++s, w += g.dilation_w) {
            if (w >= 0 && w < g.w) {
              inside(patch + s * channels, start + w * g.c, channels);
            } else {
              padding(patch + s * channels, channels);
            }
          }
        }
      }
      if (++q < width) continue;
      q = 0;
      if (++p < height) continue;
      p = 0;
      ++n;
    }
  }

  core::Geometry g_;
  Scratch<T> values_;
};

}  // namespace twinfuse::reference
