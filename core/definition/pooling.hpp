// Max and global average pooling.
#pragma once

#include "core/definition/problem.hpp"

namespace twinfuse::core {

// y or argmax, both exact.
TWINFUSE_PORTABLE Expected max_pooled(const Problem& problem, Port port, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const std::int64_t pixel = i / g.c, q = pixel % g.q(), p = pixel / g.q() % g.p(), n = pixel / g.q() / g.p();
  double best = 0;
  int where = -1;
  for (int tap = 0; tap < g.r * g.s; ++tap) {
    const std::int64_t h = p * g.stride_h - g.pad_top + tap / g.s,
                       w = q * g.stride_w - g.pad_left + tap % g.s;
    if (h < 0 || h >= g.h || w < 0 || w >= g.w) continue;
    const double x = problem.input(Port::kX, ((n * g.h + h) * g.w + w) * g.c + i % g.c);
    if (where < 0 || x > best || x != x) {
      best = x;
      where = tap;
    }
  }
  return {port == Port::kY ? best : where};
}

TWINFUSE_PORTABLE Expected max_pool_gradient(const Problem& problem, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const std::int64_t pixel = i / g.c, w = pixel % g.w, h = pixel / g.w % g.h, n = pixel / g.w / g.h;
  double sum = 0, size = 0;
  for (std::int64_t r = (h + g.pad_top) % g.stride_h; r < g.r && r <= h + g.pad_top; r += g.stride_h) {
    for (std::int64_t s = (w + g.pad_left) % g.stride_w; s < g.s && s <= w + g.pad_left; s += g.stride_w) {
      const std::int64_t p = (h + g.pad_top - r) / g.stride_h, q = (w + g.pad_left - s) / g.stride_w;
      const std::int64_t pooled = ((n * g.p() + p) * g.q() + q) * g.c + i % g.c;
      if (p >= g.p() || q >= g.q()) continue;
      if (problem.input(Port::kArgmax, pooled) != static_cast<double>(r * g.s + s)) continue;
      sum += problem.input(Port::kDy, pooled);
      size += fabs(problem.input(Port::kDy, pooled));
    }
  }
  return {sum, problem.storage(sum) + 16 * problem.math_unit() * size};
}

TWINFUSE_PORTABLE Expected average_pooled(const Problem& problem, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const std::int64_t pixels = g.h * g.w;
  double sum = 0, size = 0;
  for (std::int64_t pixel = 0; pixel < pixels; ++pixel) {
    const double x = problem.input(Port::kX, (i / g.c * pixels + pixel) * g.c + i % g.c);
    sum += x;
    size += fabs(x);
  }
  const double mean = sum / static_cast<double>(pixels);
  return {mean, problem.storage(mean) + 128 * problem.math_unit() * size / static_cast<double>(pixels)};
}

TWINFUSE_PORTABLE Expected average_pool_gradient(const Problem& problem, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const double value =
      problem.input(Port::kDy, i / (g.h * g.w * g.c) * g.c + i % g.c) / static_cast<double>(g.h * g.w);
  return {value, problem.storage(value) + 8 * problem.math_unit() * fabs(value)};
}

}  // namespace twinfuse::core
