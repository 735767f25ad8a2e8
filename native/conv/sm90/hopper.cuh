// The instructions of compute capability 9.0 that our tensor-core kernels use around their products: barriers
// in shared memory, and bulk tensor copies. Addresses are those of the shared window.
//
// Every tile in shared memory is made of panels: rows of 64 16-bit values, swizzled over 128 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "native/common/pair.cuh"
#include "native/conv/sm90/tensor_map.hpp"

namespace twinfuse::native::hopper {

using Address = std::uint32_t;

inline constexpr int kWarpgroup = 128;

__device__ inline Address address_of(const void* shared) {
  return static_cast<Address>(__cvta_generic_to_shared(shared));
}

template <class T>
__device__ T* pointer_to(Address at) {
  return static_cast<T*>(__cvta_shared_to_generic(at));
}

// A kernel's dynamic shared memory.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return *reinterpret_cast<Layout*>(memory);
}

// The channels that a panel starts with, among `all` of a tensor. It has none from `end` on.
struct ChannelRange {
  int first, all, end = all;
};

// Of the 16 bytes at that place of a panel.
__device__ inline int swizzled(int row, int pack) { return row * kPanelRowBytes + (pack ^ row % 8) * 16; }

// The compiler would turn an `if` into a branch around all that makes the words, and overlap none of that.
__device__ inline void store_if(bool wanted, Address to, const std::uint32_t (&words)[4]) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.shared.v4.b32 [%1], {%2, %3, %4, "
      "%5};\n}" ::"r"(int{wanted}),
      "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// How many registers each thread of this warpgroup has from here on.
template <int kCount>
__device__ inline void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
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
  __device__ bool is_done(int parity) const {
    int done;
    asm volatile(
        "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.b32 %0, 1, 0, "
        "done;\n}"
        : "=r"(done)
        : "r"(at), "r"(parity)
        : "memory");
    return done != 0;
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

// Shows this thread's writes to shared memory to the copy engine and the tensor cores. It must also stand
// between a load and a copy that overwrites its source: a barrier alone does not wait for the load.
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

// Of a box in a map_plane.
struct BoxCorner {
  int c, w, n, h;
};

__device__ inline void load(Address to, const CUtensorMap& map, Mbarrier done, BoxCorner at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(at.c), "r"(at.w), "r"(at.n), "r"(at.h)
      : "memory");
}

// Into the L2 cache.
__device__ inline void prefetch(const CUtensorMap& map, BoxCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.c),
               "r"(at.w), "r"(at.n), "r"(at.h)
               : "memory");
}

// Both ends are multiples of 16 bytes.
__device__ inline void prefetch(const void* first, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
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

__device__ inline void store(const CUtensorMap& map, Address from, int column, int row, int plane) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
               "r"(from), "r"(column), "r"(row), "r"(plane)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void store(const CUtensorMap& map, Address from, BoxCorner at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
      "r"(from), "r"(at.c), "r"(at.w), "r"(at.n), "r"(at.h)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read their tiles, but for the last few.
template <int kLeft = 0>
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLeft) : "memory");
}

// A warp's 16 x 16 block, as an accumulator has it: pairs of neighbours from the upper left, lower left,
// upper right and lower right quarter. Lane i gives the address of row i % 16, half i / 16.
struct Block {
  std::uint32_t pairs[4] = {};

  template <class T>
  __device__ __forceinline__ static Block of(const float* values) {
    return {{narrow<T>(values[0], values[1]), narrow<T>(values[2], values[3]),
             narrow<T>(values[4], values[5]), narrow<T>(values[6], values[7])}};
  }
  template <class T>
  __device__ __forceinline__ float element(int i) const {
    const float2 pair = widen<T>(pairs[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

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

  // For a block whose columns are rows in memory. Lane i gives row i % 8 of quarter i / 8.
  __device__ void load_transposed(Address at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(at)
                 : "memory");
  }
  __device__ void store_transposed(Address at) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(at)
                 : "memory");
  }
};

inline constexpr int kBlockBytes = 16 * kPanelRowBytes;  // From a block to the one below it in memory.

}  // namespace twinfuse::native::hopper
