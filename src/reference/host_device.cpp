#include "reference/host_device.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

class HostDevice final : public core::Device {
 public:
  bool is_gpu() const override { return false; }
  std::string description() const override { return "CPU"; }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memmove(to, from, bytes);
  }

  void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memset(data, byte, bytes);
  }

  void convert(const core::Conversion& conversion, Stream /*stream*/) override {
    for_each_range(conversion.count(), kTaskElements, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) conversion.apply(i);
    });
  }

  void synchronize(Stream /*stream*/) override {}

  double time(const std::function<void()>& work, Stream /*stream*/) override {
    using Clock = std::chrono::steady_clock;
    constexpr int kRuns = 3;
    double best = std::numeric_limits<double>::infinity();
    for (int run = 0; run < kRuns; ++run) {
      const Clock::time_point start = Clock::now();
      work();
      best = std::min(best, std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    }
    return best;
  }

  std::string foreign_memory(const void* /*pointer*/) override { return {}; }
  core::AddressRange allocation_of(const void* /*pointer*/) override {
    return {1, std::numeric_limits<std::uintptr_t>::max()};
  }

 protected:
  void* acquire(std::size_t bytes) override { return std::aligned_alloc(kAlignment, bytes); }
  void release(void* data) noexcept override { std::free(data); }
};

}  // namespace

std::shared_ptr<core::Device> make_host_device() { return std::make_shared<HostDevice>(); }

}  // namespace twinfuse::reference
