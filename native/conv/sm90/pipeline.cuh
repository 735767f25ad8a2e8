// Stages of shared memory that one thread fills and consuming warps empty, in turn. Between the two, other
// warps may change each stage in place. Each role walks through the stages with a copy of its own.
#pragma once

#include "native/conv/sm90/wgmma.cuh"

namespace twinfuse::native::hopper {

class Pipeline {
 public:
  using Barriers = std::uint64_t[3 * kMostStages];

  __device__ Pipeline(Address tiles, int stage_bytes, int stages, const Barriers& barriers,
                      bool changed = false)
      : tiles_(tiles),
        barriers_(address_of(barriers)),
        stage_bytes_(stage_bytes),
        stages_(stages),
        awaited_(changed ? kChanged : kFull) {}

  // By one thread, before the block synchronizes.
  __device__ void init(int consuming_warps, int changing_warps = 1) const {
    for (int stage = 0; stage < stages_; ++stage) {
      barrier(kFull, stage).init(1);
      barrier(kChanged, stage).init(changing_warps);
      barrier(kEmpty, stage).init(consuming_warps);
    }
  }

  __device__ bool has_room() const { return barrier(kEmpty, stage_).is_done(parity_ ^ 1); }

  // copy(stage, barrier) must copy exactly `bytes`.
  template <class Copy>
  __device__ __forceinline__ void fill(int bytes, const Copy& copy) {
    barrier(kEmpty, stage_).wait(parity_ ^ 1);
    fill_now(bytes, copy);
  }

  // Once it has room.
  template <class Copy>
  __device__ __forceinline__ void fill_now(int bytes, const Copy& copy) {
    barrier(kFull, stage_).arrive_expecting(bytes);
    copy(tiles(), barrier(kFull, stage_));
    advance();
  }

  template <class Change>
  __device__ __forceinline__ void change(const Change& body) {
    barrier(kFull, stage_).wait(parity_);
    body(tiles());
    proxy_fence();
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier(kChanged, stage_).arrive();
    advance();
  }

  // Waits for the current stage.
  __device__ Address acquire() const {
    barrier(awaited_, stage_).wait(parity_);
    return tiles();
  }

  // Returns the stage that it leaves, which each consuming warp has to release.
  __device__ int advance() {
    const int left = stage_;
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
    return left;
  }

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) barrier(kEmpty, stage).arrive();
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
      const Address stage = acquire();
      begin_products();
      start(stage, step);
      end_products();
      await_products<1>();
      if (step > 0) release(previous);
      previous = advance();
    }
    started();
    await_products();
    release(previous);
  }

 private:
  enum Event { kFull, kChanged, kEmpty };

  __device__ Mbarrier barrier(Event event, int stage) const { return {barriers_ + 24 * stage + 8 * event}; }
  __device__ Address tiles() const { return tiles_ + stage_ * stage_bytes_; }

  Address tiles_, barriers_;
  int stage_bytes_, stages_;
  Event awaited_;
  int stage_ = 0, parity_ = 0;
};

}  // namespace twinfuse::native::hopper
