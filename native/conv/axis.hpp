// One axis of a convolution, as a halo kernel sees it. Going forward, the source is x and the target is y.
// Going back they are dy and dx. A cell is one position of the target; or, going back with a stride, one
// position for each phase of that.
#pragma once

#include <algorithm>
#include <vector>

#include "native/common/divisor.hpp"
#include "ops/geometry.hpp"

namespace twinfuse::native {

// The sizes that cut `count` into equal pieces, up to `most`.
inline std::vector<int> even_cuts(int count, int most) {
  std::vector<int> sizes;
  for (int size = 1; size <= std::min(count, most); ++size) {
    if (ceil_div(count, ceil_div(count, size)) == size) sizes.push_back(size);
  }
  return sizes;
}

struct Axis {
  // What the target's position cell * phases + phase takes from the source's cell * step + offset.
  struct Tap {
    int phase, index, offset;
  };

  static Axis down(const core::Geometry& g, bool backward) {
    return {backward, g.h, g.p(), g.r, g.stride_h, g.pad_top, g.dilation_h};
  }
  static Axis across(const core::Geometry& g, bool backward) {
    return {backward, g.w, g.q(), g.s, g.stride_w, g.pad_left, g.dilation_w};
  }

  int source, target, step, phases, cells;
  std::vector<Tap> taps;
  int first = 0, reach = 0;  // Of the offsets.

 private:
  Axis(bool backward, std::int64_t in, std::int64_t out, int window, int stride, int pad, int dilation)
      : source(static_cast<int>(backward ? out : in)),
        target(static_cast<int>(backward ? in : out)),
        step(backward ? 1 : stride),
        phases(backward ? stride : 1),
        cells(ceil_div(target, phases)) {
    for (int phase = 0; phase < phases; ++phase) {
      for (int index = 0; index < window; ++index) {
        const int ahead = index * dilation - pad;
        if ((phase - ahead) % phases == 0)
          taps.push_back({phase, index, backward ? (phase - ahead) / phases : ahead});
      }
    }
    first = std::ranges::min(taps, {}, &Tap::offset).offset;
    reach = std::ranges::max(taps, {}, &Tap::offset).offset - first + 1;
  }
};

}  // namespace twinfuse::native
