#include "device/device.hpp"

#include <algorithm>
#include <chrono>

#include "base/text.hpp"
#include "ops/exchange_half.hpp"

namespace twinfuse::core {

void Device::apply(const ExchangeHalf& half, Stream /*stream*/) {
  for (std::int64_t c = 0; c < half.count(); ++c) half.apply(c);
}

void Device::apply(const GuardRawSums& guard, Stream /*stream*/) {
  for (std::int64_t c = 0; c < guard.count(); ++c) guard.apply(c);
}

std::shared_ptr<std::uint64_t> Device::shared_with_host(std::size_t words) {
  const auto memory = std::make_shared<std::vector<std::uint64_t>>(words);
  return {memory, memory->data()};
}

void Device::use_allocator(Allocator allocator) {
  require(!allocator.allocate == !allocator.release, "An allocator needs both allocate and release.");
  allocator_ = std::move(allocator);
}

void* Device::borrow(std::size_t bytes) {
  if (!allocator_.allocate) return acquire(bytes);
  void* data = allocator_.allocate(bytes);
  if (data == nullptr) return nullptr;
  try {
    wait_until_idle();
    const std::string foreign = foreign_memory(data);
    require(foreign.empty(), "The allocator gave ", foreign, ", which ", description(), " cannot use.");
    require(reinterpret_cast<std::uintptr_t>(data) % kAlignment == 0,
            "The allocator gave memory that is not aligned to ", kAlignment, " bytes.");
  } catch (const Error&) {
    allocator_.release(data);
    throw;
  }
  return data;
}

void Device::give_back(void* data) noexcept {
  if (!allocator_.release) return release(data);
  try {
    wait_until_idle();
  } catch (const Error&) {
    return;  // Work may still be using it, so a leak is the lesser harm.
  }
  allocator_.release(data);
}

Buffer Device::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  void* data = aligned(bytes) < bytes ? nullptr : borrow(aligned(bytes));
  if (data == nullptr) {
    fail(ErrorCode::kOutOfMemory, "There is no room for ", bytes, " more bytes on ", description(),
         "; twinfuse holds ", bytes_.load(), " there. Use a smaller batch.");
  }
  const std::size_t now = bytes_ += bytes;
  std::size_t peak = peak_bytes_;
  while (peak < now && !peak_bytes_.compare_exchange_weak(peak, now)) {
  }
  const auto deleter = [device = shared_from_this(), bytes](void* memory) {
    device->give_back(memory);
    device->bytes_ -= bytes;
  };
  return {std::shared_ptr<void>(data, deleter), bytes};
}

std::vector<double> Device::time_parts(const MarkedWork& work) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> runs(3);
  for (std::vector<double>& parts : runs) {
    std::vector<Clock::time_point> marks;
    work(nullptr, [&] { marks.push_back(Clock::now()); });
    for (std::size_t i = 1; i < marks.size(); ++i)
      parts.push_back(std::chrono::duration<double, std::micro>(marks[i] - marks[i - 1]).count());
  }
  return medians(runs);
}

double Device::time_copy(void* to, const void* from, std::size_t bytes) {
  const auto work = [&](Stream stream, const std::function<void()>& mark) {
    mark();
    copy(to, from, bytes, stream);
    mark();
  };
  return time_parts(work).front();
}

std::vector<double> medians(const std::vector<std::vector<double>>& runs) {
  std::vector<double> result(runs.front().size()), times(runs.size());
  for (std::size_t part = 0; part < result.size(); ++part) {
    for (std::size_t run = 0; run < runs.size(); ++run) times[run] = runs[run][part];
    std::ranges::sort(times);
    result[part] = times[times.size() / 2];
  }
  return result;
}

}  // namespace twinfuse::core
