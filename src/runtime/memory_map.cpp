#include "runtime/memory_map.hpp"

#include <algorithm>
#include <numeric>

#include "device/device.hpp"

namespace twinfuse::layers {
namespace {

class Arena {
 public:
  // The lowest offset at which it collides with nothing.
  std::size_t first_fit(const Lifetime& item) const {
    std::size_t offset = 0;
    for (const Taken& taken : taken_) {
      if (taken.item.last < item.first || taken.item.first > item.last) continue;
      if (offset + item.bytes <= taken.offset) break;
      offset = std::max(offset, taken.offset + core::aligned(taken.item.bytes));
    }
    return offset;
  }

  void take(const Lifetime& item, std::size_t offset) {
    taken_.insert(std::ranges::upper_bound(taken_, offset, {}, &Taken::offset), {item, offset});
    bytes_ = std::max(bytes_, offset + core::aligned(item.bytes));
  }

  std::size_t bytes() const { return bytes_; }

 private:
  struct Taken {
    Lifetime item;
    std::size_t offset;
  };
  std::vector<Taken> taken_;  // By offset.
  std::size_t bytes_ = 0;
};

}  // namespace

MemoryMap map_memory(const std::vector<Lifetime>& lifetimes) {
  // Saved tensors go in the order in which they are written, so the free part is one stretch at the end.
  // Then the rest, largest first.
  std::vector<std::size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](std::size_t i, std::size_t j) {
    const Lifetime &a = lifetimes[i], &b = lifetimes[j];
    if (a.saved != b.saved) return a.saved;
    return a.saved ? a.first < b.first : a.bytes > b.bytes;
  });

  Arena saved, workspace;
  std::vector<Place> places(lifetimes.size());
  for (const std::size_t i : order) {
    const Lifetime& item = lifetimes[i];
    const std::size_t offset = item.saved ? saved.bytes() : saved.first_fit(item);
    const bool in_saved = item.saved || offset + item.bytes <= saved.bytes();
    places[i] = {in_saved, in_saved ? offset : workspace.first_fit(item)};
    (in_saved ? saved : workspace).take(item, places[i].offset);
  }
  return {places, saved.bytes(), workspace.bytes()};
}

}  // namespace twinfuse::layers
