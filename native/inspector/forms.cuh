// What the inspector's kernels share. Include it first.
#pragma once

// A kernel's constants reach only the code that is inlined into it.
#include "base/portable.hpp"
#undef TWINFUSE_PORTABLE
#define TWINFUSE_PORTABLE __host__ __device__ __forceinline__

#include "gpu/launch.cuh"
#include "native/inspector/kernels.hpp"

namespace twinfuse::native {

inline constexpr std::int64_t kMostWorkers = std::int64_t{kMostTallies} * gpu::kThreads;
// Enough rows to pay for what a worker reads and works out about its channel.
inline constexpr std::int64_t kFewestRows = 8;

// A kernel is specialised by copying its task and writing constants over the fields that it was chosen for.
// Most of the definition then folds away, and so does the copy. kAny leaves a field as it is. If the compiler
// keeps the copy, the kernel is half as fast, and `cuobjdump -res-usage` shows a stack of over 1,000 bytes.
// It does so when too much code reads the copy, even code that the constants would then remove.
inline constexpr int kAny = 0;

template <auto kValue>
inline constexpr bool is_fixed = std::is_enum_v<decltype(kValue)>;

template <auto kValue, class Field>
__device__ __forceinline__ void fix(Field& field) {
  if constexpr (is_fixed<kValue>) field = kValue;
}

// A ResNet's max pool has kernels of its own, in which the loops over a window unroll.
inline bool has_usual_pool(const core::Op& op) {
  const core::Geometry& g = op.shape;
  return (op.prologue.unpool || op.kind == core::OpKind::kMaxPool) && g.r == 3 && g.s == 3 &&
         g.stride_h == 2 && g.stride_w == 2 && g.dilation_h == 1 && g.dilation_w == 1;
}

template <bool kUsualPool>
__device__ __forceinline__ void fix_pool(core::Op& op) {
  if constexpr (kUsualPool) {
    op.prologue.unpool = op.kind != core::OpKind::kMaxPool;
    op.shape.r = op.shape.s = 3;
    op.shape.stride_h = op.shape.stride_w = 2;
    op.shape.dilation_h = op.shape.dilation_w = 1;
  }
}

// Every thread of the block must call it. Not inlined, since it would outweigh the rest of most kernels.
inline __device__ __noinline__ void write_block_tally(core::Tally own, core::Tally* result) {
  alignas(core::Tally) __shared__ unsigned char storage[gpu::kThreads * sizeof(core::Tally)];
  auto* tallies = reinterpret_cast<core::Tally*>(storage);
  tallies[threadIdx.x] = own;
#pragma unroll 1
  for (unsigned half = gpu::kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) continue;
    own.merge(tallies[threadIdx.x + half]);
    tallies[threadIdx.x] = own;
  }
  if (threadIdx.x == 0) *result = own;
}

}  // namespace twinfuse::native
