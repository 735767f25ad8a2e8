// Brings a slab's filter into a warp's registers, as the right operands of its products. Each load touches
// eight cache lines, and memory stands idle meanwhile, so the loads are as wide as a group allows.
#pragma once

#include "native/conv/lines/strip.cuh"

namespace twinfuse::native::lines {

// For each meeting, bundle of the target, and half of its channels.
template <class Taps>
using Filter = uint2[Taps::kMeetings][kSlabBundles][2][kTaps];

// With Layout::shares_filter, the block's filter follows the ring. The padding spreads the rows over the
// banks.
inline constexpr int kRowPacks = kTaps * kBundle / kVector, kSharedRowPacks = kRowPacks + 1,
                     kSlabRows = kSlabBundles * kBundle,
                     kSharedFilterBytes = kMostSharedSlabs * kSlabRows * kSharedRowPacks * sizeof(uint4);

// Own is the kernel's Stages.
template <class Taps, class Own>
class FilterLoader {
 public:
  __device__ FilterLoader(const Work& work, Filter<Taps>& filter)
      : work_(work), filter_(filter), first_(Taps::kFolded ? 0 : Share(work.layout).first_channel(0)) {}

  // Wide loads go ahead of the ring's copies, behind which they would wait.
  __device__ __forceinline__ void start() {
    if (is_shared()) return copy_rows();
    if (is_wide()) Taps::kBackward ? load_runs() : load_packs();
  }

  // Every thread must call it, right after making the ring. It may overwrite the warp's first line in the
  // `spare` stage.
  __device__ __forceinline__ void finish(unsigned spare) {
    if (is_shared()) return load_rows();
    if (is_wide()) {
      if (!Taps::kBackward) trade_packs(spare);
    } else if (work_.layout.group.value() > 1) {
      load_pairs<unsigned>();
    } else {
      load_pairs<std::uint16_t>();
    }
    if constexpr (Taps::kBackward) {
#pragma unroll
      for (int i = 0; i < Taps::kMeetings * kSlabBundles * 2 * kTaps; ++i) {
        uint2& words = filter_[i / kTaps / 4][i / kTaps / 2 % 2][i / kTaps % 2][i % kTaps];
        words = {transposed(words.x), transposed(words.y)};
      }
    }
  }

 private:
  static constexpr bool kDense = Taps::kMeetings > 1;
  static_assert(Taps::kBackward || !kDense);
  static constexpr int kSourcePacks = 2 * Taps::kMeetings;     // That a bundle of the target meets.
  static constexpr int kRun = kDense ? kVector : kVector / 2;  // Neighbours among a thread's results.

  static constexpr int kTapsALoad = 4 / kSourcePacks, kLoads = (kTaps + kTapsALoad - 1) / kTapsALoad;

  __device__ bool is_shared() const { return Taps::kIsPlainForward && work_.layout.shares_filter; }
  __device__ bool is_wide() const {
    return kDense || work_.layout.group.value() >= (Taps::kBackward ? kRun : kVector);
  }

  __device__ static unsigned row() { return threadIdx.x % 32 / 4; }
  __device__ static unsigned quarter() { return threadIdx.x % 4; }

  __device__ unsigned first_channel(int bundle) const {
    return first_ + (kDense || Taps::kFolded ? 0 : bundle * kBundle);
  }

  // In a column of the products. A thread gets one half of a Pack in each bundle. Where the bundles meet, the
  // order is free, and it gets a whole one.
  __device__ unsigned target_channel(int bundle, int half, unsigned column) const {
    const unsigned pair = first_channel(bundle) + half * 2 + column % 2;
    return pair + (kDense ? column / 2 * kVector + bundle * 4 : column / 2 % 2 * kVector + column / 4 * 4);
  }

  __device__ unsigned& word(int bundle, int half, int source_pack, int tap) const {
    uint2& words =
        filter_[kDense ? source_pack / 2 ^ bundle : 0][bundle][half][Taps::kBackward ? kTaps - 1 - tap : tap];
    return source_pack % 2 == 0 ? words.x : words.y;
  }

  // Zeros if `place`, which is a filter_index, is negative.
  template <class Words>
  __device__ Words read(int place, unsigned tap) const {
    const auto* const from = work_.launch.args.template as<std::uint16_t>(Port::kW);
    const unsigned group = kDense ? kSlabBundles * kBundle : work_.layout.group.value();
    return place < 0 ? Words{} : __ldg(reinterpret_cast<const Words*>(from + (place + tap * group)));
  }

  // Pairs of x's channels are neighbours in memory, unless a group has only one.
  template <class Word>
  __device__ __forceinline__ void load_pairs() {
    constexpr bool kBackward = Taps::kBackward, kSingle = sizeof(Word) == 2;
    const Word* const weights = work_.launch.args.template as<Word>(Port::kW);
    const unsigned pitch = kSingle ? 1 : work_.layout.group.value() / 2;
#pragma unroll
    for (int i = 0; i < 4 * kSlabBundles; ++i) {
      const unsigned target = target_channel(i / 4, i / 2 % 2, kBackward ? 2 * quarter() : row()),
                     source = first_channel(i / 4) + i % 2 * kVector + (kBackward ? row() : 2 * quarter()),
                     k = kBackward ? source : target, second = kSingle ? k % 2 : 0;
      const int place = filter_index(work_, (kBackward ? target : source) + second, k);
      // Selecting takes fewer instructions than skipping a load.
      const Word* const from = weights + max(place, 0) / (kSingle ? 1U : 2U);
      const unsigned factor = pinned(place < 0 ? 0 : 1U << 16 * second);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        word(i / 4, i / 2 % 2, i % 2, tap) = __ldg(from + tap * pitch) * factor;
    }
  }

  // Backward, x's channels are the target's, so a run of them is one load.
  __device__ __forceinline__ void load_runs() {
#pragma unroll
    for (int i = 0; i < kSlabPacks; ++i) {
      const int bundle = i / kSourcePacks, pack = i % kSourcePacks;
      const int place = filter_index(work_, target_channel(bundle, 0, 2 * quarter()),
                                     first_channel(bundle) + pack * kVector + row());
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const auto run = read<std::conditional_t<kDense, uint4, uint2>>(place, tap);
        word(bundle, 0, pack, tap) = run.x;
        word(bundle, 1, pack, tap) = run.y;
        if constexpr (kDense) {
          word(1, 0, pack, tap) = run.z;
          word(1, 1, pack, tap) = run.w;
        }
      }
    }
  }

  // Forward, four lanes load four Packs of a row.
  __device__ __forceinline__ void load_packs() {
#pragma unroll
    for (int i = 0; i < 2 * kSlabBundles; ++i) {
      const int place = filter_index(work_, first_channel(i / 2) + quarter() % kSourcePacks * kVector,
                                     target_channel(i / 2, i % 2, row()));
#pragma unroll
      for (int j = 0; j < kLoads; ++j)
        packs_[i / 2][i % 2][j] =
            read<uint4>(place, min(j * kTapsALoad + quarter() / kSourcePacks, kTaps - 1));
    }
  }

  // Each of them needs one pair of every Pack.
  __device__ __forceinline__ void trade_packs(unsigned spare) {
    const Place own = own_place(),
                rows(line_start() + swizzled<kSlabPacks>(threadIdx.x % 8, threadIdx.x % 32 / 8));
#pragma unroll
    for (int i = 0; i < kSlabBundles * kLoads; ++i) {
      const int bundle = i / kLoads, j = i % kLoads;
#pragma unroll
      for (int half = 0; half < 2; ++half) own.in(spare)[half * kHalfLine] = packs_[bundle][half][j];
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 traded = load_four(rows.in(spare) + half * kHalfLine);
        const unsigned words[] = {traded.x, traded.y, traded.z, traded.w};
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const int tap = j * kTapsALoad + m / kSourcePacks;
          if (tap < kTaps) word(bundle, half, m % kSourcePacks, tap) = words[m];
        }
      }
      __syncwarp();
    }
  }

  __device__ static uint4* shared_rows() { return &shared_memory<uint4>() + Own::kAllBytes / sizeof(uint4); }
  __device__ unsigned block_rows() const { return work_.layout.slabs.value() * kSlabRows; }

  // A group of copies of its own.
  __device__ __forceinline__ void copy_rows() const {
    const unsigned count = block_rows() * kRowPacks, first = blockIdx.x * count,
                   end = work_.layout.packs * kVector * kRowPacks;
    const uint4* const from = work_.launch.args.template as<uint4>(Port::kW) + first;
#pragma unroll
    for (int j = 0; j < kMostSharedSlabs * kSlabRows * kRowPacks; j += gpu::kThreads) {
      const unsigned i = j + threadIdx.x;
      if (i < count) start_copy<Fetch::kAgain>(shared_rows() + i + i / kRowPacks, from + i, first + i < end);
    }
    commit_copies();
  }

  __device__ __forceinline__ void load_rows() {
    await_copies<Own::kCount - 1>();
    __syncthreads();
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int bundle = 0; bundle < kSlabBundles; ++bundle) {
      const unsigned own = target_channel(bundle, lane / 16, lane % 8) - blockIdx.x * block_rows();
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const uint4 words = load_four(shared_rows() + own * kSharedRowPacks + 2 * tap + lane / 8 % 2);
        filter_[0][bundle][0][tap] = {words.x, words.y};
        filter_[0][bundle][1][tap] = {words.z, words.w};
      }
    }
  }

  const Work& work_;
  Filter<Taps>& filter_;
  unsigned first_;  // The slab's first channel.
  uint4 packs_[kSlabBundles][2][kLoads];
};

}  // namespace twinfuse::native::lines
