// Asynchronous copies and a warp's matrix instructions. Before compute capability 8.0 they trap.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#if __CUDA_ARCH__ >= 800
#define TWINFUSE_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TWINFUSE_SM80_ASM(...) __trap()
#endif

namespace twinfuse::native {

// Aligned to the longest swizzled row.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(256) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

enum class Fetch {
  kOnce,
  kWholeLine,  // The L2 cache also gets the rest of the 128 bytes, which later copies will want.
  kAgain,      // It stays in the L1 cache. That is also faster for a filter which every block wants.
};

// Starts copying 16 bytes to shared memory. Without `wanted` it writes zeros, and `from` may be anywhere.
template <Fetch kFetch = Fetch::kOnce>
__device__ void start_copy(void* to, const void* from, bool wanted = true) {
#define TWINFUSE_COPY(how)                                                                       \
  TWINFUSE_SM80_ASM("cp.async." how " [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), \
                    "r"(wanted ? 16 : 0)                                                         \
                    : "memory")
  if constexpr (kFetch == Fetch::kOnce) TWINFUSE_COPY("cg.shared.global");
  if constexpr (kFetch == Fetch::kWholeLine) TWINFUSE_COPY("cg.shared.global.L2::128B");
  if constexpr (kFetch == Fetch::kAgain) TWINFUSE_COPY("ca.shared.global");
#undef TWINFUSE_COPY
}

// Waits for this thread's copies.
__device__ inline void await_copies() { TWINFUSE_SM80_ASM("cp.async.wait_all;" ::: "memory"); }

// Makes one group of this thread's copies since the last.
__device__ inline void commit_copies() { TWINFUSE_SM80_ASM("cp.async.commit_group;" ::: "memory"); }

// Waits for all but its latest groups.
template <int kPending>
__device__ void await_copies() {
  TWINFUSE_SM80_ASM("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// 8x8 matrices. Lane l points at row l % 8 of matrix l / 8.
__device__ inline uint4 load_four(const void* row) {
  uint4 m{};
  TWINFUSE_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                    : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                    : "r"(shared_address(row))
                    : "memory");
  return m;
}

__device__ inline uint4 load_four_transposed(const void* row) {
  uint4 m{};
  TWINFUSE_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                    : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                    : "r"(shared_address(row))
                    : "memory");
  return m;
}

__device__ inline uint2 load_two_transposed(const void* row) {
  uint2 m{};
  TWINFUSE_SM80_ASM("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                    : "=r"(m.x), "=r"(m.y)
                    : "r"(shared_address(row))
                    : "memory");
  return m;
}

// Of an 8x8 matrix, as load_four gives them.
__device__ inline unsigned transposed(unsigned matrix) {
  TWINFUSE_SM80_ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// d[16, 8] += a[16, 16] b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds pairs that start at
// a(g, 2t), a(g + 8, 2t), a(g, 2t + 8), a(g + 8, 2t + 8); b(2t, g), b(2t + 8, g); d(g, 2t), d(g + 8, 2t).
template <class T>
__device__ void multiply_add(float (&d)[4], uint4 a, uint2 b) {
#define TWINFUSE_MMA(type)                                                            \
  TWINFUSE_SM80_ASM("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                    ".f32 "                                                           \
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
                    : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    TWINFUSE_MMA("f16");
  } else {
    TWINFUSE_MMA("bf16");
  }
#undef TWINFUSE_MMA
}

}  // namespace twinfuse::native

#undef TWINFUSE_SM80_ASM
