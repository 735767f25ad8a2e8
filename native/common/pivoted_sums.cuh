// Statistics that are summed in f32 about a pivot, which is one of the values, and meet in f64.
#pragma once

#include "native/common/warp_sums.cuh"

namespace twinfuse::native {

// The sums of x and x^2 over `count` values, from those of x - pivot and its square.
__device__ __forceinline__ double2 raw_sums(float2 sums, double pivot, double count) {
  return {sums.x + count * pivot, sums.y + pivot * (2.0 * sums.x + count * pivot)};
}

// One thread's, about the first Pack that it adds.
template <class P>
class PivotedSums {
 public:
  __device__ __forceinline__ void add(const P& values) {
    if (count_++ == 0) pivot_ = values;
    accumulate(values);
  }

  // The first `count` of them, without a branch for each.
  template <int kRows>
  __device__ __forceinline__ void add(const P (&rows)[kRows], int count) {
    if (count == 0) return;
    if (count_ == 0) pivot_ = rows[0];
    count_ += count;
#pragma unroll
    for (int i = 0; i < kRows; ++i) accumulate(i < count ? rows[i] : pivot_);
  }

  __device__ __forceinline__ void total(double2 (&raw)[P::kSize]) const {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) raw[i] = raw_sums(sums_[i], pivot_[i], count_);
  }

 private:
  __device__ __forceinline__ void accumulate(P values) {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const float offset = values[i] - pivot_[i];
      sums_[i] = {sums_[i].x + offset, fmaf(offset, offset, sums_[i].y)};
    }
  }

  P pivot_ = {};
  float2 sums_[P::kSize] = {};
  unsigned count_ = 0;
};

}  // namespace twinfuse::native
