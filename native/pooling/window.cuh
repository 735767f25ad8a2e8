// What the kernels with one thread for each Pack of their result know of the op.
#pragma once

#include "native/common/pack.cuh"

namespace twinfuse::native {

// The geometry in 32 bits, with channels counted in Packs.
template <class P>
struct Window {
  explicit Window(const Launch& launch, const core::Geometry& g)
      : args(launch.args),
        slices(launch.op.slices),
        n(g.n),
        h(g.h),
        w(g.w),
        packs(g.c / P::kSize),
        p(g.p()),
        q(g.q()) {}

  struct Position {
    int n, row, column, pack;
  };

  __device__ Position position(unsigned index, unsigned height, unsigned width) const {
    const unsigned pixel = index / packs, line = pixel / width;
    return {static_cast<int>(line / height), static_cast<int>(line % height), static_cast<int>(pixel % width),
            static_cast<int>(index % packs)};
  }

  __device__ P load(Port port, const core::Slice& slice, int pixel, int pack) const {
    return P::load(args[port], place_of<P>(slice, pixel, pack, packs));
  }

  // At `index` of the dense tensor.
  __device__ void store(Port port, const core::Slice& slice, unsigned index,
                        const float (&values)[P::kSize]) const {
    P result;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) result.set(i, values[i]);
    result.store(args[port],
                 slice.pitch == 0 ? index : place_of<P>(slice, index / packs, index % packs, packs));
  }

  core::Args args;
  core::Slices slices;
  int n, h, w, packs, p, q;
};

}  // namespace twinfuse::native
