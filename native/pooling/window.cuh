// What the kernels with one thread for each Pack of their result know of the op.
#pragma once

#include "native/common/divisor.hpp"
#include "native/common/pack.cuh"

namespace twinfuse::native {

// The geometry in 32 bits, with channels counted in Packs.
template <class P>
struct Window {
  // Each thread has one Pack of `result`.
  Window(const Launch& launch, const core::Geometry& result)
      : args(launch.args),
        slices(launch.op.slices),
        h(launch.op.shape.h),
        w(launch.op.shape.w),
        packs(launch.op.shape.c / P::kSize),
        p(launch.op.shape.p()),
        q(launch.op.shape.q()),
        threads(result.rows() * packs),
        by_packs_(packs),
        by_width_(result.w),
        by_height_(result.h) {}

  struct Position {
    int n, row, column, pack;
    int pixel;  // Among all of the result's.
  };

  __device__ Position position(unsigned index) const {
    Position at;
    at.pack = by_packs_.take_remainder(index);
    at.pixel = index;
    at.column = by_width_.take_remainder(index);
    at.row = by_height_.take_remainder(index);
    at.n = index;
    return at;
  }

  __device__ P load(Port port, const core::Slice& slice, int pixel, int pack) const {
    return P::load(args[port], place_of<P>(slice, pixel, pack, packs));
  }

  __device__ void store(Port port, const core::Slice& slice, int pixel, int pack, const P& values) const {
    values.store(args[port], place_of<P>(slice, pixel, pack, packs));
  }

  core::Args args;
  core::Slices slices;
  int h, w, packs, p, q;
  std::int64_t threads;

 private:
  Divisor by_packs_, by_width_, by_height_;
};

}  // namespace twinfuse::native
