// Stages in shared memory that a kernel copies into and multiplies from. Their rows are swizzled, so that one
// Pack of eight neighbouring rows fills all banks.
#pragma once

#include "native/common/mma.cuh"
#include "native/common/stages.cuh"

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
  __device__ explicit Place(unsigned packs)
      : address_(pinned(shared_address(&shared_memory<uint4>() + packs))) {}

  // `stage` is what a Ring gives.
  __device__ uint4* in(unsigned stage) const {
    return static_cast<uint4*>(__cvta_shared_to_generic(address_ + stage));
  }

  // That many Packs further along the row. The sum of the Packs' numbers, before swizzling, must have no
  // carry. A row must be aligned to its size.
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

// A prologue, on two of this thread's Packs that lie kApart.
template <class T, int kApart>
__device__ __forceinline__ void normalize(uint4* first, const Pack<float, kVector>& scale,
                                          const Pack<float, kVector>& bias,
                                          const core::ActivationStage& activation,
                                          const bool (&wanted)[2] = {true, true}) {
  constexpr int kCount = 2;
  using P = Pack<T, kVector>;
  float values[kCount * kVector];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const P pack = P::load(first, i * kApart);
#pragma unroll
    for (int c = 0; c < kVector; ++c) values[i * kVector + c] = fmaf(pack[c], scale[c], bias[c]);
  }
  P results[kCount];
  if (activation.function == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kCount * kPairs; ++i)
      results[i / kPairs].values[i % kPairs] = narrow_relu<T>(values[2 * i], values[2 * i + 1]);
  } else {
    activate_all(activation, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = P::of([&](int c) { return values[i * kVector + c]; });
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (wanted[i]) results[i].store(first, i * kApart);
  }
}

// Which threads read what each other has copied.
enum class Readers { kBlock, kWarp };

// `copy(stage)` starts this thread's copies for the next step, if there is one. A stage is an offset in
// bytes.
template <int kStages, Readers kReaders, class Copy>
class Ring {
 public:
  __device__ Ring(unsigned stage_bytes, const Copy& copy) : copy_(copy), stage_bytes_(stage_bytes) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i, last_ += stage_bytes_) fill();
  }

  // The next stage, once all have copied it. Before that, `change(stage)` may change what this thread copied.
  template <class Change>
  __device__ __forceinline__ unsigned next(const Change& change) {
    const unsigned stage = last_ == (kStages - 1) * stage_bytes_ ? 0 : last_ + stage_bytes_;
    await_copies<kStages - 2>();
    change(stage);
    if constexpr (kReaders == Readers::kBlock) {
      __syncthreads();
    } else {
      __syncwarp();
    }
    fill();
    return last_ = stage;
  }

 private:
  __device__ __forceinline__ void fill() {
    copy_(last_);
    commit_copies();
  }

  Copy copy_;
  unsigned stage_bytes_, last_ = 0;  // The stage that was read last, and so is filled next.
};

}  // namespace twinfuse::native
