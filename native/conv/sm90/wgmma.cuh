// A warpgroup's matrix products.
#pragma once

#include <type_traits>

#include "native/conv/sm90/hopper.cuh"

namespace twinfuse::native::hopper {

// Which way a factor's sum runs in its tile.
enum class Sum {
  kAlongRows,   // One panel, with a row for each row or column of the result.
  kAcrossRows,  // Panels of 64 rows, each for 64 rows or columns of the result.
};

// Terms 16 * slice and up of a tile. The tile may start at any row, since the swizzle follows the address.
// `group_rows` lead from eight rows to the next eight, and `panel_rows` from a panel to the next.
template <Sum kSum>
struct WgmmaDescriptor {
  static constexpr int kTransposed = static_cast<int>(kSum);
  std::uint64_t descriptor;

  __device__ WgmmaDescriptor(Address tile, int slice, unsigned group_rows = 8, unsigned panel_rows = kPanel) {
    constexpr unsigned kSwizzle128 = 1U << 30, kRow = kPanelRowBytes >> 4;
    const unsigned next_panel = kSum == Sum::kAlongRows ? 1 : panel_rows * kRow;
    const unsigned start =
        ((tile & 0x3ffffU) >> 4) + slice * (kSum == Sum::kAlongRows ? 2 : 2 * group_rows * kRow);
    descriptor = std::uint64_t{kSwizzle128 | group_rows * kRow} << 32 | ((next_panel << 16) + start);
  }

  __device__ void skip_rows(unsigned count) { descriptor += count * (kPanelRowBytes >> 4); }

  // Of a factor that is no panel, but made of 8 x 8 pieces whose rows of 16 bytes follow one another. The
  // steps count such rows, to the next piece along the sum and across it. Pieces may overlap.
  struct Pieces {
    Address first;
    unsigned along, across;
  };
  __device__ explicit WgmmaDescriptor(const Pieces& pieces, unsigned skipped_rows)
      : descriptor(std::uint64_t{pieces.across} << 32 |
                   ((pieces.along << 16) + ((pieces.first & 0x3ffffU) >> 4) + skipped_rows)) {}
};

// clang-format off
#define TWINFUSE_PLACES_8 "%0, %1, %2, %3"
#define TWINFUSE_PLACES_24 TWINFUSE_PLACES_8 ", %4, %5, %6, %7, %8, %9, %10, %11"
#define TWINFUSE_PLACES_56 TWINFUSE_PLACES_24 ", %12, %13, %14, %15, %16, %17, %18, %19" \
    ", %20, %21, %22, %23, %24, %25, %26, %27"
#define TWINFUSE_PLACES_64 TWINFUSE_PLACES_56 ", %28, %29, %30, %31"
#define TWINFUSE_PLACES_112 TWINFUSE_PLACES_64 ", %32, %33, %34, %35, %36, %37, %38, %39" \
    ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55"
#define TWINFUSE_PLACES_128 TWINFUSE_PLACES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TWINFUSE_PLACES_160 TWINFUSE_PLACES_128 ", %64, %65, %66, %67, %68, %69, %70, %71" \
    ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TWINFUSE_PLACES_192 TWINFUSE_PLACES_160 ", %80, %81, %82, %83, %84, %85, %86, %87" \
    ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TWINFUSE_PLACES_208 TWINFUSE_PLACES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TWINFUSE_PLACES_224 TWINFUSE_PLACES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TWINFUSE_PLACES_256 TWINFUSE_PLACES_224 ", %112, %113, %114, %115, %116, %117, %118, %119" \
    ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TWINFUSE_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TWINFUSE_EIGHT(i) TWINFUSE_FOUR(i), TWINFUSE_FOUR(i + 4)
#define TWINFUSE_SUMS_8 TWINFUSE_FOUR(0)
#define TWINFUSE_SUMS_24 TWINFUSE_SUMS_8, TWINFUSE_EIGHT(4)
#define TWINFUSE_SUMS_56 TWINFUSE_SUMS_24, TWINFUSE_EIGHT(12), TWINFUSE_EIGHT(20)
#define TWINFUSE_SUMS_64 TWINFUSE_SUMS_56, TWINFUSE_FOUR(28)
#define TWINFUSE_SUMS_112 TWINFUSE_SUMS_64, TWINFUSE_EIGHT(32), TWINFUSE_EIGHT(40), TWINFUSE_EIGHT(48)
#define TWINFUSE_SUMS_128 TWINFUSE_SUMS_112, TWINFUSE_EIGHT(56)
#define TWINFUSE_SUMS_160 TWINFUSE_SUMS_128, TWINFUSE_EIGHT(64), TWINFUSE_EIGHT(72)
#define TWINFUSE_SUMS_192 TWINFUSE_SUMS_160, TWINFUSE_EIGHT(80), TWINFUSE_EIGHT(88)
#define TWINFUSE_SUMS_208 TWINFUSE_SUMS_192, TWINFUSE_EIGHT(96)
#define TWINFUSE_SUMS_224 TWINFUSE_SUMS_208, TWINFUSE_EIGHT(104)
#define TWINFUSE_SUMS_256 TWINFUSE_SUMS_224, TWINFUSE_EIGHT(112), TWINFUSE_EIGHT(120)
#define TWINFUSE_WGMMA(n, type, adds, factors, ...)                                                            \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #adds ", 0;\n"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" TWINFUSE_PLACES_##n "}, "  \
               factors ";\n}" : TWINFUSE_SUMS_##n : "r"(int{add}), "l"(b.descriptor), "n"(b.kTransposed), __VA_ARGS__)
#define TWINFUSE_TYPED(n, ...)                                                                                 \
  if constexpr (std::is_same_v<T, __half>) TWINFUSE_WGMMA(n, "f16", __VA_ARGS__);                              \
  else TWINFUSE_WGMMA(n, "bf16", __VA_ARGS__);
// The numbers are those of the operands after the sums.
#define TWINFUSE_WIDTH(n, adds, right, flips, a0, a1, a2, a3)                                                  \
  if constexpr (kColumns == n && std::is_same_v<A, Block>) {                                                   \
    TWINFUSE_TYPED(n, adds, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #right ", adds, 1, 1, %" #flips,     \
                   "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]))                         \
  } else if constexpr (kColumns == n) {                                                                        \
    TWINFUSE_TYPED(n, adds, "%" #a0 ", %" #right ", adds, 1, 1, %" #a1 ", %" #flips,                           \
                   "l"(a.descriptor), "n"(A::kTransposed))                                                     \
  } else

// Starts sums = [sums +] a b for 64 rows. `a` is a WgmmaDescriptor, or a Block in each warp. A thread's
// sums[4 * j + i] is at row 16 * warp + lane / 4 + 8 * (i / 2), and column 8 * j + 2 * (lane % 4) + i % 2.
template <class T, int kColumns, class A, Sum kB>
__device__ __forceinline__ void wgmma(float* sums, const A& a, WgmmaDescriptor<kB> b, bool add) {
  TWINFUSE_WIDTH(8, 4, 5, 6, 7, 8, 9, 10)
  TWINFUSE_WIDTH(24, 12, 13, 14, 15, 16, 17, 18)
  TWINFUSE_WIDTH(56, 28, 29, 30, 31, 32, 33, 34)
  TWINFUSE_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
  TWINFUSE_WIDTH(112, 56, 57, 58, 59, 60, 61, 62)
  TWINFUSE_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
  TWINFUSE_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
  TWINFUSE_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
  TWINFUSE_WIDTH(208, 104, 105, 106, 107, 108, 109, 110)
  TWINFUSE_WIDTH(224, 112, 113, 114, 115, 116, 117, 118)
  TWINFUSE_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
  static_assert(kColumns < 0, "There is no product of that width.");
}
// clang-format on

// Before a run of products, and after it.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// A run of start(0), start(1) and so on. A branch within a run would make its products wait for one another.
template <int kCount, class Start>
__device__ __forceinline__ void run_products(const Start& start) {
  begin_products();
#pragma unroll
  for (int i = 0; i < kCount; ++i) start(i);
  end_products();
}

// Until no more than that many runs are unfinished.
template <int kRuns = 0>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRuns) : "memory");
}

// Keeps the compiler from moving other uses of the sums across this point, since products write them later.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Likewise for a factor in registers, which products read later.
template <int kCount>
__device__ __forceinline__ void pin(Block (&blocks)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(blocks[i / 4].pairs[i % 4])::"memory");
}

}  // namespace twinfuse::native::hopper
