#include "gpu/side_streams.hpp"

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

namespace twinfuse::gpu {
namespace {

constexpr int kLanes = 8;

// Tells streams apart. cudaStreamPerThread is one value for a different stream on each thread.
using StreamKey = std::pair<cudaStream_t, std::thread::id>;

StreamKey key_of(cudaStream_t stream) {
  return {stream, stream == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id()};
}

struct Capture {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // Only while it is active.
};

Capture capture_of(cudaStream_t stream) {
  Capture capture;
  check(cudaStreamGetCaptureInfo(stream, &capture.status, &capture.id), "cudaStreamGetCaptureInfo");
  return capture;
}

}  // namespace

struct SideStreams::Lane {
  Unique<cudaStream_t> stream = make_stream();
  Unique<cudaEvent_t> forked = make_event(cudaEventDisableTiming);
  std::vector<Unique<cudaEvent_t>> done;  // One for each open fork, used in turn.
  std::optional<StreamKey> last_main;
  bool last_captured = false;

  // A stream that has joined a capture stays in it until that capture ends, which is after the call.
  bool can_join(const Capture& wanted) const {
    if (!last_captured) return true;
    const Capture own = capture_of(stream.get());
    return own.status == cudaStreamCaptureStatusNone || (own.status == cudaStreamCaptureStatusActive &&
                                                         wanted.status == own.status && wanted.id == own.id);
  }
};

class SideStreams::Loan final : public core::SideStream {
 public:
  // The pool's mutex must be held.
  Loan(SideStreams& pool, std::list<Lane>::iterator lane, cudaStream_t main)
      : pool_(pool), lane_(*lane), main_(main) {
    held_.splice(held_.end(), pool.idle_, lane);
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  ~Loan() override {
    // A fork is still open only while an exception passes, which says more than a failure here could.
    if (joins_ != forks_ && (cudaEventRecord(lane_.forked.get(), lane_.stream.get()) != cudaSuccess ||
                             cudaStreamWaitEvent(main_, lane_.forked.get()) != cudaSuccess)) {
      cudaGetLastError();
    }
    const std::lock_guard lock(pool_.mutex_);
    pool_.idle_.splice(pool_.idle_.end(), held_);
  }

  void fork(const std::function<void(Stream)>& work) override {
    check(cudaEventRecord(lane_.forked.get(), main_), "cudaEventRecord");
    check(cudaStreamWaitEvent(lane_.stream.get(), lane_.forked.get()), "cudaStreamWaitEvent");
    cudaEvent_t done = lane_.done[forks_++ % kMostOpen].get();
    work(lane_.stream.get());
    check(cudaEventRecord(done, lane_.stream.get()), "cudaEventRecord");
  }

  void join() override {
    check(cudaStreamWaitEvent(main_, lane_.done[joins_ % kMostOpen].get()), "cudaStreamWaitEvent");
    ++joins_;
  }

 private:
  SideStreams& pool_;
  std::list<Lane> held_;
  Lane& lane_;
  cudaStream_t main_;
  std::size_t forks_ = 0, joins_ = 0;
};

SideStreams::SideStreams() : idle_(kLanes) {
  for (Lane& lane : idle_) {
    while (lane.done.size() < core::SideStream::kMostOpen)
      lane.done.push_back(make_event(cudaEventDisableTiming));
  }
}

SideStreams::~SideStreams() = default;

std::unique_ptr<core::SideStream> SideStreams::lend(cudaStream_t main) {
  const Capture capture = capture_of(main);
  const StreamKey key = key_of(main);
  const std::lock_guard lock(mutex_);
  // A stream keeps to its lane, since sharing one would make it wait for another stream's work.
  auto lane = std::ranges::find_if(
      idle_, [&](const Lane& each) { return each.last_main == key && each.can_join(capture); });
  if (lane == idle_.end())
    lane = std::ranges::find_if(idle_, [&](const Lane& each) { return each.can_join(capture); });
  if (lane == idle_.end()) return nullptr;
  lane->last_main = key;
  lane->last_captured = capture.status != cudaStreamCaptureStatusNone;
  return std::make_unique<Loan>(*this, lane, main);
}

}  // namespace twinfuse::gpu
