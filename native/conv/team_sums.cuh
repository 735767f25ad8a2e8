// The end of a block whose teams of warps each have sums for the same elements of a matrix product.
#pragma once

#include <algorithm>

#include "native/common/mma.cuh"
#include "native/common/pack.cuh"

namespace twinfuse::native {

// Each thread has kQuads. The workspace becomes [blockIdx.y, blockIdx.x, kQuads, thread of a team].
template <int kTeams, int kQuads>
class TeamSums {
  static_assert((kTeams & (kTeams - 1)) == 0);
  static constexpr int kTeamThreads = gpu::kThreads / kTeams, kOthers = kTeams - 1,
                       kQuadBytes = kOthers * kTeamThreads * sizeof(Quad);
  static constexpr int kRoundQuads = 2 * kTeams;  // In short rounds, the stores overlap the adding.

 public:
  static constexpr int kPartQuads = kQuads * kTeamThreads, kSharedBytes = kRoundQuads * kQuadBytes;
  static_assert(kSharedBytes <= gpu::kPortableSharedBytes);

  // Adds up own(i) over the teams. They take turns, so each keeps its share in registers. Every thread must
  // call it, with no copy under way.
  template <class Own>
  __device__ __forceinline__ static void store(const Own& own, void* workspace) {
    const unsigned team = __shfl_sync(~0U, threadIdx.x / kTeamThreads, 0),
                   thread = threadIdx.x % kTeamThreads;
    Quad* const shared = &shared_memory<Quad>() + thread;
    Quad* const to =
        static_cast<Quad*>(workspace) + ((blockIdx.y * gridDim.x + blockIdx.x) * kPartQuads + thread);
    // Where a team's Quad i waits for the team that adds it up.
    const auto slot = [](int i, unsigned from) {
      return i % kRoundQuads * kOthers * kTeamThreads + ((from ^ i % kTeams) - 1) * kTeamThreads;
    };
#pragma unroll
    for (int first = 0; first < kQuads; first += kRoundQuads) {
      const int end = min(first + kRoundQuads, kQuads);
      __syncthreads();
#pragma unroll
      for (int i = first; i < end; ++i) {
        if (i % kTeams != team) own(i).store(shared, slot(i, team));
      }
      __syncthreads();
#pragma unroll
      for (int adder = 0; adder < kTeams; ++adder) {
        if (adder != team) continue;
#pragma unroll
        for (int i = first; i < end; ++i) {
          if (i % kTeams != adder) continue;
          Quad total = own(i);
#pragma unroll
          for (int other = 1; other < kTeams; ++other) total += Quad::load(shared, slot(i, adder ^ other));
          total.store(to, i * kTeamThreads);
        }
      }
    }
  }
};

}  // namespace twinfuse::native
