// One thread's statistics over many rows: short runs in f32, which add up in f64.
#pragma once

#include "native/common/pack.cuh"
#include "native/common/pivoted_sums.cuh"

namespace twinfuse::native {

// In the place of PivotedSums, for a short run of bf16. A square has 16 bits, so the sums of values that lie
// close together are exact. Values that lie far apart have a variance that dwarfs the rounding. The
// sums overflow from values of 3e18 on.
template <class P>
class PlainSums {
 public:
  template <int kRows>
  __device__ __forceinline__ void add(const P (&rows)[kRows], int count) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const P values = i < count ? rows[i] : P{};
#pragma unroll
      for (int c = 0; c < P::kSize; ++c)
        sums_[c] = {sums_[c].x + values[c], fmaf(values[c], values[c], sums_[c].y)};
    }
  }

  __device__ __forceinline__ void total(double2 (&raw)[P::kSize]) const {
#pragma unroll
    for (int c = 0; c < P::kSize; ++c) raw[c] = {sums_[c].x, sums_[c].y};
  }

 private:
  float2 sums_[P::kSize] = {};
};

// Totals starts as zeros.
template <class P, class Totals = double2[P::kSize]>
class LongSums {
 public:
  // With fewer, f64 would set the pace on a GeForce. With more, a flat channel would lose its variance: to
  // rounding in bf16, and to a pivot that is an outlier in f16.
  static constexpr unsigned kRowsInRun = 32;

  // The first `count` of the rows.
  template <int kRows>
  __device__ __forceinline__ void add(const P (&rows)[kRows], int count) {
    add_to_run(rows, count);
    if ((rows_ += kRows) >= kRowsInRun) end_run();
  }

  // For a loop that must not branch, and so ends the runs itself.
  template <int kRows>
  __device__ __forceinline__ void add_to_run(const P (&rows)[kRows], int count) {
    run_.add(rows, count);
  }

  __device__ __forceinline__ void total(double2 (&raw)[P::kSize]) const {
    run_.total(raw);
#pragma unroll
    for (int c = 0; c < P::kSize; ++c) raw[c] += totals_[c];
  }

  __device__ __forceinline__ void end_run() {
    double2 raw[P::kSize];
    total(raw);
    run_ = {};
    rows_ = 0;
#pragma unroll
    for (int c = 0; c < P::kSize; ++c) totals_[c] = raw[c];
  }

 private:
  std::conditional_t<std::is_same_v<typename P::Scalar, __nv_bfloat16>, PlainSums<P>, PivotedSums<P>> run_;
  unsigned rows_ = 0;
  Totals totals_ = {};
};

}  // namespace twinfuse::native
