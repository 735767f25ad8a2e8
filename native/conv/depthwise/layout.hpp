// How the depthwise kernels share out their work. A thread keeps to one or two channels, with their filter in
// its registers. It walks down a strip of a few columns, and reads each row of that once.
#pragma once

#include "native/common/divisor.hpp"
#include "native/common/members.hpp"

namespace twinfuse::native::depthwise {

inline constexpr int kBlockThreads = 128;

// What the registers have room for. `size` is the filter's height and width.
constexpr int channels_of_thread(int size) { return size == 3 ? 2 : 1; }
constexpr int resident_blocks(int size, int stride, bool backward) {
  if (size == 7) return 2;
  return backward || stride == 2 ? 3 : 4;
}
// Of y going forward, and of x going back.
constexpr int strip_columns(int stride, bool backward) { return backward && stride == 2 ? 8 : 7; }

struct Layout {
  int packs, lanes;  // A Pack is a thread's channels. Those in a pixel, and in a block.
  int height, width;
  int top, left;  // Where the first strip starts. Going back that may be -1, to line it up with the stride.
  int strip_rows;
  Divisor strips_down, strips_across;
  int strips;  // In the batch.
  int parts;   // The blocks that share a channel.
};

Layout lay_out(const core::Geometry& shape, bool backward, const gpu::Hardware& hardware);

// Their workspaces are as finish_convolution_sums and add_partial_products take them.
void launch_forward(const Layout& layout, const Launch& launch);
// Either gradient is left out if its Launch has no arguments. If both read an x, it is the same one.
void launch_backward(const Layout& layout, const Launch& data, const Launch& weights, const Producer& norm);

}  // namespace twinfuse::native::depthwise
