// Max and global average pooling.
#pragma once

#include "compat/definition/stages.hpp"

namespace twinfuse::core {

struct Pixel {
  int n, h, w;
};

TWINFUSE_PORTABLE Pixel pixel_of(std::uint32_t row, std::uint32_t height, std::uint32_t width) {
  const std::uint32_t line = row / width;
  return {static_cast<int>(line / height), static_cast<int>(line % height), static_cast<int>(row % width)};
}

// The input elements that one output element is the maximum of.
class PoolWindow {
 public:
  TWINFUSE_PORTABLE PoolWindow(const Channel& channel, std::uint32_t row)
      : channel_(channel), g_(channel.op.shape), output_(pixel_of(row, channel.p, channel.q)) {}

  // -1 in the padding, and beyond the window.
  TWINFUSE_PORTABLE int input_row(int r, int s) const {
    const int h = output_.h * g_.stride_h - g_.pad_top + r * g_.dilation_h;
    const int w = output_.w * g_.stride_w - g_.pad_left + s * g_.dilation_w;
    const int height = static_cast<int>(g_.h), width = static_cast<int>(g_.w);
    return r >= g_.r || h < 0 || h >= height || w < 0 || w >= width ? -1
                                                                    : (output_.n * height + h) * width + w;
  }

  // After the prologue, if there is one. Its activation is a ReLU.
  TWINFUSE_PORTABLE double value(int row) const {
    const double x = channel_.problem.input(Port::kX, channel_.index(row));
    return channel_.op.prologue.affine ? rounded(channel_.op.dtype, relu(x * channel_.scale + channel_.bias))
                                       : x;
  }

 private:
  const Channel& channel_;
  const Geometry& g_;
  Pixel output_;
};

// Rounding in a prologue can decide which tap wins, so there argmax is judged by the value that it points at.
TWINFUSE_PORTABLE double value_at_tap(const Channel& channel, std::uint32_t row, int tap) {
  const PoolWindow window(channel, row);
  const int input = window.input_row(tap / channel.op.shape.s, tap % channel.op.shape.s);
  return input < 0 ? -1 : window.value(input);
}

// y or argmax, both exact unless there is a prologue.
TWINFUSE_PORTABLE Expected max_pooled(const Channel& channel, Port port, std::uint32_t row) {
  const Problem& problem = channel.problem;
  const Geometry& g = problem.op.shape;
  const PoolWindow window(channel, row);
  double best = 0;
  int where = -1;
  TWINFUSE_UNROLL(1)
  for (int r = 0; r < g.r; ++r) {
    TWINFUSE_UNROLL(3)
    for (int s = 0; s < g.s; ++s) {
      const int input = window.input_row(r, s);
      const double x = window.value(input < 0 ? 0 : input);  // Loads that no branch guards can overlap.
      if (input >= 0 && (where < 0 || x > best || x != x)) {
        best = x;
        where = r * g.s + s;
      }
    }
  }
  if (!problem.op.prologue.affine) return {port == Port::kY ? best : where};
  return {best, problem.storage(best) + 16 * problem.math_unit() * (best + 2 * fabs(channel.bias))};
}

TWINFUSE_PORTABLE Expected max_pool_gradient(const Channel& channel, std::uint32_t row) {
  const Problem& problem = channel.problem;
  const Geometry& g = problem.op.shape;
  const Pixel at = pixel_of(row, static_cast<std::uint32_t>(g.h), static_cast<std::uint32_t>(g.w));
  // The last window that can hold the pixel, and the pixel's place in it.
  const int down = at.h + g.pad_top, across = at.w + g.pad_left;
  const int last_p = down / g.stride_h, last_q = across / g.stride_w;
  double sum = 0, size = 0;
  const auto add_window = [&](int p, int q) {
    const int r = down - p * g.stride_h, s = across - q * g.stride_w;
    const bool holds = p >= 0 && p < channel.p && q >= 0 && q < channel.q;
    const std::uint32_t pooled = channel.index(holds ? (at.n * channel.p + p) * channel.q + q : 0);
    const Raw given = load_raw(problem.in[Port::kDy], problem.op.dtype, pooled);
    const int tap = problem.in.as<std::uint8_t>(Port::kArgmax)[pooled];
    const bool chosen = r == tap / g.s * g.dilation_h && s == tap % g.s * g.dilation_w;
    const double dy = widen(holds && chosen ? given : 0, problem.op.dtype);
    sum += dy;
    size += fabs(dy);
  };
  // Four at a time, so that their loads overlap.
  TWINFUSE_UNROLL(1)
  for (int up = 0; up * g.stride_h <= (g.r - 1) * g.dilation_h; up += 2) {
    TWINFUSE_UNROLL(1)
    for (int left = 0; left * g.stride_w <= (g.s - 1) * g.dilation_w; left += 2) {
      TWINFUSE_UNROLL(4)
      for (int i = 0; i < 4; ++i) add_window(last_p - up - i / 2, last_q - left - i % 2);
    }
  }
  return {sum, problem.storage(sum) + 16 * problem.math_unit() * size};
}

// Before it is rounded.
TWINFUSE_PORTABLE Expected image_mean(const Problem& problem, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const std::int64_t pixels = g.h * g.w;
  double sum = 0, slack = 0;
  for (std::int64_t pixel = 0; pixel < pixels; ++pixel) {
    const Expected x = summed_input(problem, (i / g.c * pixels + pixel) * g.c + i % g.c, i % g.c);
    sum += x.value;
    slack += 4 * x.tolerance + 128 * problem.math_unit() * fabs(x.value);
  }
  return {sum / static_cast<double>(pixels), slack / static_cast<double>(pixels)};
}

TWINFUSE_PORTABLE Expected average_pooled(const Problem& problem, std::int64_t i) {
  Expected mean = image_mean(problem, i);
  if (problem.op.epilogue.relative) {
    const Expected first = image_mean(problem, i % problem.op.shape.c);
    mean = {first.value - mean.value, first.tolerance + mean.tolerance};
  }
  return {mean.value, problem.storage(mean.value) + mean.tolerance};
}

TWINFUSE_PORTABLE Expected average_pool_gradient(const Problem& problem, std::int64_t i) {
  const Geometry& g = problem.op.shape;
  const double value =
      problem.input(Port::kDy, i / (g.h * g.w * g.c) * g.c + i % g.c) / static_cast<double>(g.h * g.w);
  return {value, problem.storage(value) + 8 * problem.math_unit() * fabs(value)};
}

}  // namespace twinfuse::core
