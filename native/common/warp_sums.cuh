// Adding up the lanes of a warp, in a fixed order. All lanes must take part.
#pragma once

namespace twinfuse::native {

__device__ inline void operator+=(double2& total, double2 more) {
  total = {total.x + more.x, total.y + more.y};
}

// Over the lanes whose numbers differ only in the bits from `first` up to, but without, `end`. Both are
// powers of two. Each of those lanes gets the sum.
template <class T>
__device__ __forceinline__ T warp_sum(T value, int first = 1, int end = 32) {
  for (int distance = first; distance < end; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

__device__ __forceinline__ double2 warp_sum(double2 value, int first = 1) {
  return {warp_sum(value.x, first), warp_sum(value.y, first)};
}

// Adds up two lanes that are `distance` apart. The lower one gets their `low`, and the upper their `high`.
template <class T>
__device__ __forceinline__ T fold(T low, T high, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  return (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, distance);
}

}  // namespace twinfuse::native
