// The three convolutions, each as products of tiles of patches.
#include "base/numeric.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"
#include "reference/patches.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Geometry;

constexpr std::int64_t kMostTasks = 64;
// Bounds the memory of the weight gradient's partial sums.
constexpr std::int64_t kMostPartialElements = 1 << 24;

// The output pixels of one task, if there are to be at most `tasks` and each takes a multiple of `unit`.
std::int64_t task_rows(const Geometry& g, std::int64_t unit, std::int64_t tasks) {
  const std::int64_t rows = std::max(divide_up(g.output_rows(), tasks), tile_rows(g));
  return divide_up(rows, unit) * unit;
}

// Calls body(tile, patches) for every tile. One thread takes a group's tiles of each `step` pixels, in order.
template <class T, class Body>
void for_each_tile(const Geometry& g, std::int64_t step, const Body& body) {
  parallel_for(divide_up(g.output_rows(), step) * g.groups, [&](std::int64_t task) {
    const std::int64_t first = task / g.groups * step, last = std::min(first + step, g.output_rows());
    const std::int64_t rows = divide_up(last - first, divide_up(last - first, tile_rows(g)));
    Patches<T> patches(g);
    for (std::int64_t at = first; at < last; at += rows) {
      body(Tile{at, std::min(rows, last - at), task % g.groups}, patches);
    }
  });
}

// The tile's part of y or dy.
template <class T>
Matrix<T> output_of(const Geometry& g, const Tile& tile, T* output) {
  const std::int64_t filters = g.k / g.groups;
  return {output + tile.first * g.k + tile.group * filters, tile.rows, filters, g.k};
}

// The tile's part of w or dw.
template <class T>
Matrix<T> filters_of(const Geometry& g, const Tile& tile, T* weights) {
  const std::int64_t filters = g.k / g.groups, size = patch_size(g);
  return {weights + tile.group * filters * size, filters, size, size};
}

// KRSC to [groups, patch, k / groups].
template <class T>
Scratch<T> transpose_filters(const Geometry& g, const T* weights) {
  const std::int64_t filters = g.k / g.groups, size = patch_size(g);
  Scratch<T> transposed = make_scratch<T>(g.k * size);
  for (std::int64_t k = 0; k < g.k; ++k) {
    T* const column = transposed.get() + k / filters * filters * size + k % filters;
    for (std::int64_t i = 0; i < size; ++i) column[i * filters] = weights[k * size + i];
  }
  return transposed;
}

// dx = scale * (z correction^T) + bias
template <class T>
void write_correction(const Call<T>& call) {
  const Geometry& g = call.op().shape;
  const Scratch<T> columns = transpose_filters<T>({.c = g.c, .k = g.c}, call[kCorrection]);
  T* const dx = call[kDx];
  multiply<T>({call[kZ], g.rows(), g.c, g.c}, {columns.get(), g.c, g.c, g.c}, {dx, g.rows(), g.c, g.c});
  for_each_element(g, [dx, scale = call[kScale], bias = call[kBias]](std::int64_t i, std::int64_t c) {
    dx[i] = dx[i] * scale[c] + bias[c];
  });
}

// dy, or its product with each image's factor, which is then kept in `storage`.
template <class T>
const T* multiplied_gradient(const Call<T>& call, Scratch<T>& storage) {
  const Geometry& g = call.op().shape;
  if (call[kFactor] == nullptr) return call[kDy];
  storage = make_scratch<T>(g.output_rows() * g.k);
  for_each_index(g.output_rows() * g.k,
                 [to = storage.get(), dy = call[kDy], factor = call[kFactor],
                  image = g.p() * g.q() * g.k](std::int64_t i) { to[i] = dy[i] * factor[i / image]; });
  return storage.get();
}

}  // namespace

template <class T>
void conv_forward(const Call<T>& call) {
  const core::Op& op = call.op();
  const Geometry& g = op.shape;
  Scratch<T> storage;
  const T* const input = activated_input(call, storage);
  const Scratch<T> weights = transpose_filters(g, call[kW]);
  const std::int64_t filters = g.k / g.groups, size = patch_size(g);
  for_each_tile<T>(g, task_rows(g, 1, kMostTasks), [&](const Tile& tile, Patches<T>& patches) {
    const Matrix<const T> columns{weights.get() + tile.group * size * filters, size, filters, filters};
    multiply(patches.gather(tile, input), columns, output_of(g, tile, call[kY]));
  });
  if (op.epilogue.changes_values()) {
    const bool scaled = op.epilogue.affine == core::Affine::kScaleBias;
    apply_epilogue<T>(call, g.output(), call[kY], scaled ? call[kScale] : nullptr,
                      call[scaled ? kBias : kBeta]);
  }
  if (op.moments() == core::Moments::kNone && !op.has_mask()) return;
  round_values(call[kY], g.output_rows() * g.k, op.dtype);
  write_mask(call, g.output(), call[kY]);
  if (op.moments() != core::Moments::kNone) write_moments(call, g.output(), call[kY]);
}

// Each range of pixels sums into a copy of dw of its own; the copies are then added in order.
template <class T>
void weight_grad(const Call<T>& call) {
  const Geometry& g = call.op().shape;
  Scratch<T> storage;
  const T* const input = activated_input(call, storage);
  const std::int64_t count = g.k * patch_size(g);
  const std::int64_t step =
      task_rows(g, 1, std::clamp<std::int64_t>(kMostPartialElements / count, 1, kMostTasks));
  const std::int64_t parts = divide_up(g.output_rows(), step);
  const Scratch<T> partial = make_scratch<T>(parts * count);
  for_each_tile<T>(g, step, [&](const Tile& tile, Patches<T>& patches) {
    const Matrix<T> sums = filters_of(g, tile, partial.get() + tile.first / step * count);
    if (tile.first % step == 0) std::fill_n(sums.data, sums.rows * sums.columns, T{0});
    add_transposed_product(output_of<const T>(g, tile, call[kDy]), patches.gather(tile, input), sums);
  });
  for_each_range(count, kTaskElements / parts, [&](std::int64_t first, std::int64_t last) {
    std::vector<double> total(last - first);
    for (std::int64_t part = 0; part < parts; ++part) {
      for (std::int64_t i = first; i < last; ++i) total[i - first] += partial[part * count + i];
    }
    std::ranges::copy(total, call[kDw] + first);
  });
}

// Patches overlap within an image, so each task takes whole images.
template <class T>
void data_grad(const Call<T>& call) {
  const core::Op& op = call.op();
  const Geometry& g = op.shape;
  T* const dx = call[kDx];
  Scratch<T> storage;
  const T* const dy = multiplied_gradient(call, storage);
  if (op.epilogue.corrected) {
    write_correction(call);
  } else if (!op.epilogue.accumulate) {
    for_each_index(g.rows() * g.c, [=](std::int64_t i) { dx[i] = 0; });
  }
  if (const int step = op.epilogue.spread; step > 0) {
    const Geometry z = op.spreading().output();
    for_each_index(z.rows(), [&, addend = call[kZ]](std::int64_t row) {
      const std::int64_t line = row / z.w,
                         pixel = (line / z.h * g.h + line % z.h * step) * g.w + row % z.w * step;
      std::copy_n(addend + row * g.c, g.c, dx + pixel * g.c);
    });
  }
  for_each_tile<T>(g, task_rows(g, g.p() * g.q(), kMostTasks), [&](const Tile& tile, Patches<T>& patches) {
    multiply(output_of(g, tile, dy), filters_of<const T>(g, tile, call[kW]), patches.matrix(tile));
    patches.scatter(tile, dx);
  });
  if (op.gate() == core::Gate::kNone) return;
  round_values(dx, g.rows() * g.c, op.dtype);
  apply_gate(call, dx, dx);
  if (op.epilogue.bn_sums) write_bn_sums(call, dx);
}

TWINFUSE_INSTANTIATE(conv_forward);
TWINFUSE_INSTANTIATE(weight_grad);
TWINFUSE_INSTANTIATE(data_grad);

}  // namespace twinfuse::reference
