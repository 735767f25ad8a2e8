#include "native/conv/depthwise/layout.hpp"

#include <algorithm>

namespace twinfuse::native::depthwise {
namespace {

// Whole sectors of memory, and as few idle threads as can be. A wider block wins a near tie.
int choose_lanes(int packs, int channels) {
  constexpr int kSectorChannels = 16;
  const auto merit = [&](int lanes) {
    const int busy = packs * (kBlockThreads / lanes), all = ceil_div(packs, lanes) * kBlockThreads;
    return static_cast<double>(busy) / all - 2.0 / (lanes * channels);
  };
  // store_block_sums needs a row of threads for each channel of a Pack.
  const int most = kBlockThreads / channels;
  int best = std::min(packs, most);
  for (int lanes = kSectorChannels / channels; lanes <= most; lanes += kSectorChannels / channels) {
    if (merit(lanes) > merit(best)) best = lanes;
  }
  return best;
}

}  // namespace

Layout lay_out(const core::Geometry& shape, bool backward, const gpu::Hardware& hardware) {
  const int size = shape.r, stride = shape.stride_h, channels = channels_of_thread(size);
  Layout layout{.packs = static_cast<int>(shape.c / channels)};
  layout.lanes = choose_lanes(layout.packs, channels);
  layout.height = static_cast<int>(backward ? shape.h : shape.p());
  layout.width = static_cast<int>(backward ? shape.w : shape.q());
  if (backward) {
    layout.top = -((shape.pad_top + size / 2) % stride);
    layout.left = -((shape.pad_left + size / 2) % stride);
  }
  const int across = ceil_div(layout.width - layout.left, strip_columns(stride, backward)),
            rows = layout.height - layout.top;
  const std::int64_t slots = kBlockThreads / layout.lanes;
  const int room = std::max(hardware.multiprocessors * resident_blocks(size, stride, backward) /
                                ceil_div(layout.packs, layout.lanes),
                            1);

  // Shorter strips share the work out more evenly, but each has to start, and reads rows of its neighbours.
  const int step = backward ? stride : 1, extra_rows = backward ? 2 : ceil_div(size, stride);
  const auto strips = [&](int length) { return static_cast<int>(shape.n) * across * ceil_div(rows, length); };
  const auto time = [&](int length) {
    return ceil_div(strips(length), room * slots) * (length + extra_rows);
  };
  layout.strip_rows = step;
  for (int length = 2 * step; length < rows + step; length += step) {
    if (time(length) < time(layout.strip_rows)) layout.strip_rows = length;
  }
  layout.strips_down = Divisor(ceil_div(rows, layout.strip_rows));
  layout.strips_across = Divisor(across);
  layout.strips = strips(layout.strip_rows);
  layout.parts = std::min(room, ceil_div(layout.strips, slots));
  return layout;
}

}  // namespace twinfuse::native::depthwise
