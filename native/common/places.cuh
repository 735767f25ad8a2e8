// Where a thread reads and writes in a stage of shared memory. Its rows are swizzled, so that one Pack of
// eight neighbouring rows fills all banks.
#pragma once

#include "native/common/mma.cuh"

namespace twinfuse::native {

// The place of a Pack, where a row has kPacks: 4, or a multiple of 8.
template <int kPacks>
__device__ unsigned swizzled(unsigned row, unsigned pack) {
  return row * kPacks + (pack ^ (kPacks == 4 ? row / 2 % 4 : row % 8));
}

// Keeps a value in a register. When those are scarce, the compiler would work it out anew at each step of a
// loop, which can take more instructions than the step's products.
__device__ inline unsigned pinned(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// One place in every stage.
class Place {
 public:
  Place() = default;
  __device__ explicit Place(unsigned packs, unsigned words = 0)
      : address_(pinned(shared_address(&shared_memory<uint4>() + packs) + words * sizeof(unsigned))) {}

  // `stage` is what a Ring gives.
  __device__ uint4* in(unsigned stage) const {
    return static_cast<uint4*>(__cvta_shared_to_generic(address_ + stage));
  }

  // The Pack of the same row whose number differs in these bits. A row must be aligned to its size.
  __device__ Place beside(unsigned packs) const {
    Place place = *this;
    place.address_ ^= packs * sizeof(uint4);
    return place;
  }

 private:
  unsigned address_;
};

// Where this lane points a load of 16 rows by two Packs, which takes the first eight rows first. With
// load_four_transposed that gives multiply_add's left operand, and with load_four two right ones.
template <int kPacks>
__device__ unsigned in_halves(unsigned first_pack) {
  const unsigned lane = threadIdx.x % 32;
  return swizzled<kPacks>(lane / 16 * 8 + lane % 8, first_pack + lane / 8 % 2);
}

// Likewise for a load that takes the first Pack first. With load_four that gives the left operand, and with
// load_four_transposed two right ones. The rows are rotated by `shift`.
template <int kPacks>
__device__ unsigned in_packs(unsigned first_pack, unsigned shift = 0) {
  return swizzled<kPacks>((threadIdx.x + shift) % 16, first_pack + threadIdx.x % 32 / 16);
}

}  // namespace twinfuse::native
