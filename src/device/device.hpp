// Where ops run: memory, copies and timing.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/numeric.hpp"
#include "twinfuse/context.hpp"

namespace twinfuse::core {

struct ExchangeHalf;
struct GuardRawSums;

// to = [to +] from + offset, element by element, between floating types and layouts of one shape.
struct Conversion {
  struct Side {
    void* data = nullptr;
    DType dtype = DType::kF32;
    std::int64_t strides[4] = {0, 0, 0, 1};
  };
  std::int64_t extents[4] = {1, 1, 1, 1};
  Side from = {};
  Side to = {};
  bool accumulate = false;
  double offset = 0;

  TWINFUSE_PORTABLE std::int64_t count() const { return extents[0] * extents[1] * extents[2] * extents[3]; }

  TWINFUSE_PORTABLE void apply(std::int64_t i) const {
    std::int64_t source = 0, target = 0;
    for (int axis = 3; axis >= 0 && i > 0; --axis) {
      const std::int64_t at = i < extents[axis] ? i : i % extents[axis];
      i = i < extents[axis] ? 0 : i / extents[axis];
      source += at * from.strides[axis];
      target += at * to.strides[axis];
    }
    const double old = accumulate ? load(to.data, to.dtype, target) : 0;
    store(to.data, to.dtype, target, old + load(from.data, from.dtype, source) + offset);
  }
};

// A second stream, lent to one call on a main stream. Destroying it joins all that was forked.
class SideStream {
 public:
  static constexpr std::size_t kMostOpen = 2;  // Forks that are not joined yet.

  virtual ~SideStream() = default;
  // What `work` queues on the stream that it is given runs after all that is on the main stream now.
  virtual void fork(const std::function<void(Stream)>& work) = 0;
  // What goes on the main stream from now on runs after the oldest open fork.
  virtual void join() = 0;
};

struct AddressRange {
  std::uintptr_t begin = 0, end = 0;
};

// Queues work on the stream, and calls `mark` before its first part and after each.
using MarkedWork = std::function<void(Stream, const std::function<void()>& mark)>;

// Must be owned by a shared_ptr. Only copy, synchronize and the timing functions wait for a stream.
class Device : public std::enable_shared_from_this<Device> {
 public:
  static constexpr std::size_t kAlignment = 256;

  virtual ~Device() = default;

  virtual bool is_gpu() const = 0;
  // The model, and whatever else about the hardware and driver a cached choice depends on.
  virtual std::string description() const = 0;

  // Uninitialized and aligned to kAlignment. Throws ErrorCode::kOutOfMemory.
  Buffer allocate(std::size_t bytes);
  // Zeroed host memory that kernels can write.
  virtual std::shared_ptr<std::uint64_t> shared_with_host(std::size_t words);
  // Replaces acquire and release. Call it before anything is allocated.
  void use_allocator(Allocator allocator);
  MemoryUse memory_use() const { return {bytes_, peak_bytes_}; }
  void reset_peak_memory() { peak_bytes_ = bytes_.load(); }

  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  // Within the device's memory.
  virtual void queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    copy(to, from, bytes, stream);
  }
  virtual void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream stream) = 0;
  virtual void convert(const Conversion& conversion, Stream stream) = 0;
  // By default on the host, at once.
  virtual void apply(const ExchangeHalf& half, Stream stream);
  virtual void apply(const GuardRawSums& guard, Stream stream);
  virtual void synchronize(Stream stream) = 0;
  // Microseconds for one call of `work`, which queues its work on `stream`.
  virtual double time(const std::function<void()>& work, Stream stream) = 0;
  // Microseconds for each part: the median of several runs on a stream of the device's choosing, without the
  // host's cost of launching.
  virtual std::vector<double> time_parts(const MarkedWork& work);
  // Microseconds for a copy within the device's memory.
  virtual double time_copy(void* to, const void* from, std::size_t bytes);

  virtual bool has_side_streams() const { return false; }
  // Null if none is free. It neither allocates device memory nor synchronizes.
  virtual std::unique_ptr<SideStream> side_stream(Stream /*main*/) { return nullptr; }

  // Names what this thread queues in between, for a profiler that may be attached. Ranges nest.
  virtual void begin_range(const char* /*name*/) noexcept {}
  virtual void end_range() noexcept {}

  // The stream for admission and timing.
  virtual Stream own_stream() { return nullptr; }
  virtual bool is_capturing(Stream /*stream*/) { return false; }
  // Empty if the device can use the pointer; otherwise what it is, such as "host memory".
  virtual std::string foreign_memory(const void* pointer) = 0;
  // The allocation on this device that the pointer lies in. Empty if there is none, or the device cannot
  // tell.
  virtual AddressRange allocation_of(const void* /*pointer*/) { return {}; }

  // Makes the device current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(Device& device) : device_(device), previous_(device.enter()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { device_.leave(previous_); }

   private:
    Device& device_;
    int previous_;
  };

 protected:
  // Null if there is no room.
  virtual void* acquire(std::size_t bytes) = 0;
  virtual void release(void* data) noexcept = 0;
  // For all streams, also the caller's.
  virtual void wait_until_idle() {}
  virtual int enter() { return 0; }
  virtual void leave(int /*previous*/) noexcept {}

 private:
  void* borrow(std::size_t bytes);
  void give_back(void* data) noexcept;

  Allocator allocator_;
  std::atomic<std::size_t> bytes_ = 0;
  std::atomic<std::size_t> peak_bytes_ = 0;
};

// For each part, the median over the runs.
std::vector<double> medians(const std::vector<std::vector<double>>& runs);

inline std::size_t aligned(std::size_t bytes) {
  return (bytes + Device::kAlignment - 1) / Device::kAlignment * Device::kAlignment;
}

inline void* advance(void* data, std::size_t bytes) { return static_cast<std::byte*>(data) + bytes; }

}  // namespace twinfuse::core
