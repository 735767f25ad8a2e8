// The instructions of compute capability 9.0 that our tensor-core kernels use: barriers in shared memory,
// bulk tensor copies and warpgroup products. Addresses are those of the shared window.
//
// Every tile in shared memory is made of panels: rows of 64 16-bit values, swizzled over 128 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "native/common/pair.cuh"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native::hopper {

using Address = std::uint32_t;

inline constexpr int kWarpgroup = 128;

__device__ inline Address address_of(const void* shared) {
  return static_cast<Address>(__cvta_generic_to_shared(shared));
}

// It lies in shared memory, and counts arrivals and copied bytes.
struct Mbarrier {
  Address at;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  // Until the phase of that parity is complete. On a new barrier, parity 1 is.
  __device__ void wait(int parity) const {
    asm volatile(
        "{\n.reg .pred done;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra "
        "AGAIN;\n}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

// Hardware barrier `id`, among `threads` threads. Arriving does not wait.
__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Shows this thread's writes to shared memory to the copy engine and the tensor cores.
__device__ inline void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Coordinates start with the innermost. What lies outside the tensor loads as zero, and is not stored.
__device__ inline void load(Address to, const CUtensorMap& map, Mbarrier done, int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(column), "r"(row)
      : "memory");
}

__device__ inline void load(Address to, const CUtensorMap& map, Mbarrier done, int column, int row,
                            int plane) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(column), "r"(row), "r"(plane)
      : "memory");
}

// The top left corner of a filter's window.
struct Corner {
  int w, h, n;
};

// What lies `across` and `down` from the corner of each window, from `first` on.
__device__ inline void load_windows(Address to, const CUtensorMap& map, Mbarrier done, int c, Corner first,
                                    int across, int down) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, "
      "%4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(c), "r"(first.w), "r"(first.h), "r"(first.n),
      "h"(static_cast<std::uint16_t>(across)), "h"(static_cast<std::uint16_t>(down))
      : "memory");
}

__device__ inline void store(const CUtensorMap& map, Address from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
               "r"(from), "r"(column), "r"(row)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read their tiles.
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A warp's 16 x 16 block, as an accumulator has it: pairs of neighbours from the upper left, lower left,
// upper right and lower right quarter. Lane i gives the address of row i % 16, half i / 16.
struct Block {
  std::uint32_t pairs[4] = {};

  __device__ void load(Address at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(at)
                 : "memory");
  }
  __device__ void store(Address at) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(at)
                 : "memory");
  }
};

// Which way a factor's sum runs in its tile.
enum class Sum {
  kAlongRows,   // One panel, with a row for each row or column of the result.
  kAcrossRows,  // Panels of 64 rows, each for 64 rows or columns of the result.
};

// Terms 16 * slice and up of a tile that holds 64.
template <Sum kSum>
struct WgmmaDescriptor {
  std::uint64_t descriptor;

  __device__ WgmmaDescriptor(Address tile, int slice) {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62, kEightRows = 8 * kPanelRowBytes;
    constexpr std::uint64_t kNextPanel = kSum == Sum::kAlongRows ? 16 : kPanel * kPanelRowBytes;
    const Address start = tile + slice * 16 * (kSum == Sum::kAlongRows ? 2 : kPanelRowBytes);
    descriptor = kSwizzle128 | (kEightRows >> 4 << 32) | (kNextPanel >> 4 << 16) | ((start & 0x3ffffU) >> 4);
  }
};

// clang-format off
#define TWINFUSE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TWINFUSE_SUMS_16(i) TWINFUSE_SUMS_4(i), TWINFUSE_SUMS_4(i + 4), TWINFUSE_SUMS_4(i + 8), TWINFUSE_SUMS_4(i + 12)
#define TWINFUSE_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                          "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TWINFUSE_SECOND_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                           "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TWINFUSE_PRODUCT(n, type, results, factors, adds, flips, ...)                                          \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds ", 0;\n"                                          \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" results "}, " factors      \
               ", adds, 1, 1, " flips ";\n}"                                                                   \
               : __VA_ARGS__                                                                                   \
               : "l"(a.descriptor), "l"(b.descriptor), "r"(int{add}), "n"(int(kA)), "n"(int(kB)))
#define TWINFUSE_PRODUCT_OF(type)                                                                              \
  if constexpr (kCount == 4) {                                                                                 \
    TWINFUSE_PRODUCT(8, type, "%0, %1, %2, %3", "%4, %5", "%6", "%7, %8", TWINFUSE_SUMS_4(0));                 \
  } else if constexpr (kCount == 32) {                                                                         \
    TWINFUSE_PRODUCT(64, type, TWINFUSE_FIRST_32, "%32, %33", "%34", "%35, %36",                               \
                     TWINFUSE_SUMS_16(0), TWINFUSE_SUMS_16(16));                                               \
  } else {                                                                                                     \
    static_assert(kCount == 64);                                                                               \
    TWINFUSE_PRODUCT(128, type, TWINFUSE_FIRST_32 ", " TWINFUSE_SECOND_32, "%64, %65", "%66", "%67, %68",      \
                     TWINFUSE_SUMS_16(0), TWINFUSE_SUMS_16(16), TWINFUSE_SUMS_16(32), TWINFUSE_SUMS_16(48));   \
  }
// clang-format on

// Starts sums = [sums +] a b on a warpgroup, for 64 rows and 2 * kCount columns. A thread's sums[4 * j + i]
// is at row 16 * warp + lane / 4 + 8 * (i / 2), and column 8 * j + 2 * (lane % 4) + i % 2.
template <class T, int kCount, Sum kA, Sum kB>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], WgmmaDescriptor<kA> a, WgmmaDescriptor<kB> b,
                                      bool add) {
  if constexpr (std::is_same_v<T, __half>) {
    TWINFUSE_PRODUCT_OF("f16")
  } else {
    TWINFUSE_PRODUCT_OF("bf16")
  }
}

// Keeps the compiler from moving other uses of the sums across this point, since products write them later.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Stages of shared memory that one thread fills and consuming warps empty, in turn.
class Pipeline {
 public:
  using Barriers = std::uint64_t[2 * kMostStages];

  __device__ Pipeline(Address tiles, int stage_bytes, int stages, const Barriers& barriers)
      : tiles_(tiles), barriers_(address_of(barriers)), stage_bytes_(stage_bytes), stages_(stages) {}

  // By one thread, before the block synchronizes.
  __device__ void init(int consuming_warps) const {
    for (int stage = 0; stage < stages_; ++stage) {
      full(stage).init(1);
      empty(stage).init(consuming_warps);
    }
  }

  // copy(stage, barrier) must copy exactly `bytes`.
  template <class Copy>
  __device__ __forceinline__ void fill(int bytes, const Copy& copy) {
    empty(stage_).wait(parity_ ^ 1);
    full(stage_).arrive_expecting(bytes);
    copy(tiles_ + stage_ * stage_bytes_, full(stage_));
    advance();
  }

  __device__ void seek(int step) {
    stage_ = step % stages_;
    parity_ = step / stages_ & 1;
  }

  // Calls start(stage, step) to start the products of each step, and started() after the last. Returns once
  // all are done.
  template <class Start, class Started>
  __device__ __forceinline__ void consume(int steps, const Start& start, const Started& started) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      full(stage_).wait(parity_);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      start(tiles_ + stage_ * stage_bytes_, step);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (step > 0) release(previous);
      previous = stage_;
      advance();
    }
    started();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    release(previous);
  }

 private:
  __device__ Mbarrier full(int stage) const { return {barriers_ + 16 * stage}; }
  __device__ Mbarrier empty(int stage) const { return {barriers_ + 16 * stage + 8}; }
  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) empty(stage).arrive();
  }
  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  Address tiles_, barriers_;
  int stage_bytes_, stages_;
  int stage_ = 0, parity_ = 0;
};

}  // namespace twinfuse::native::hopper
