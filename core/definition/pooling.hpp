// Max and global average pooling.
#pragma once

#include "core/definition/problem.hpp"

namespace twinfuse::core {

// The input elements that output element i is the maximum of.
class PoolWindow {
 public:
  TWINFUSE_PORTABLE PoolWindow(const Geometry& g, std::int64_t i) : g_(g), channel_(i % g.c) {
    const std::int64_t pixel = i / g.c, line = pixel / g.q();
    image_ = line / g.p();
    top_ = line % g.p() * g.stride_h - g.pad_top;
    left_ = pixel % g.q() * g.stride_w - g.pad_left;
  }

  TWINFUSE_PORTABLE std::int64_t channel() const { return channel_; }
  // -1 in the padding, and beyond the window.
  TWINFUSE_PORTABLE std::int64_t element(int tap) const {
    const std::int64_t h = top_ + tap / g_.s, w = left_ + tap % g_.s;
    if (tap >= g_.r * g_.s || h < 0 || h >= g_.h || w < 0 || w >= g_.w) return -1;
    return ((image_ * g_.h + h) * g_.w + w) * g_.c + channel_;
  }

 private:
  const Geometry& g_;
  std::int64_t channel_, image_ = 0, top_ = 0, left_ = 0;
};

// Rounding in a prologue can decide which tap wins, so there argmax is judged by the value that it points at.
TWINFUSE_PORTABLE double value_at_argmax(const Problem& problem, const Args& args, std::int64_t i) {
  const PoolWindow window(problem.op.shape, i);
  const std::int64_t element = window.element(args.as<std::uint8_t>(Port::kArgmax)[i]);
  return element < 0 ? -1 : after_prologue(problem, element, window.channel());
}

// y or argmax, both exact unless there is a prologue.
TWINFUSE_PORTABLE Expected max_pooled(const Problem& problem, Port port, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const PoolWindow window(g, i);
  double best = 0;
  int where = -1;
  for (int tap = 0; tap < g.r * g.s; ++tap) {
    const std::int64_t element = window.element(tap);
    if (element < 0) continue;
    const double x = after_prologue(problem, element, window.channel());
    if (where < 0 || x > best || x != x) {
      best = x;
      where = tap;
    }
  }
  if (!problem.op.prologue) return {port == Port::kY ? best : where};
  const double bias = fabs(problem.input(Port::kBias, window.channel()));
  return {best, problem.storage(best) + 16 * problem.math_unit() * (best + 2 * bias)};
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
