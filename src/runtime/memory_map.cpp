#include "runtime/memory_map.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "device/device.hpp"

namespace twinfuse::layers {
namespace {

// Stretches of bytes. Those that touch are kept as one.
class Stretches {
 public:
  void add(std::size_t begin, std::size_t end) {
    auto each = end_to_begin_.lower_bound(begin);
    for (; each != end_to_begin_.end() && each->second <= end; each = end_to_begin_.erase(each)) {
      begin = std::min(begin, each->second);
      end = std::max(end, each->first);
    }
    end_to_begin_.emplace_hint(each, end, begin);
  }

  // The end of the first that `bytes` at `offset` collide with, or else `offset`.
  std::size_t skip(std::size_t offset, std::size_t bytes) const {
    const auto next = end_to_begin_.upper_bound(offset);
    return next != end_to_begin_.end() && next->second < offset + bytes ? next->first : offset;
  }

 private:
  std::map<std::size_t, std::size_t> end_to_begin_;
};

// What is taken when, as a segment tree over the instructions. Node 1 is the root, and node i has the
// children 2i and 2i + 1.
class Arena {
 public:
  explicit Arena(int instructions)
      : leaves_(std::bit_ceil(static_cast<unsigned>(instructions))), nodes_(std::size_t{2} * leaves_) {}

  // The lowest offset at which it collides with nothing.
  std::size_t first_fit(const Lifetime& item) const {
    std::vector<const Stretches*> taken;
    visit(item, [&](unsigned node, bool covered) {
      taken.push_back(covered ? &nodes_[node].at_any_time : &nodes_[node].throughout);
    });
    std::size_t offset = 0;
    for (bool moved = true; moved;) {
      const std::size_t before = offset;
      for (const Stretches* each : taken) offset = each->skip(offset, item.bytes);
      moved = offset != before;
    }
    return offset;
  }

  void take(const Lifetime& item, std::size_t offset) {
    const std::size_t end = offset + core::aligned(item.bytes);
    visit(item, [&](unsigned node, bool covered) {
      nodes_[node].at_any_time.add(offset, end);
      if (covered) nodes_[node].throughout.add(offset, end);
    });
    bytes_ = std::max(bytes_, end);
  }

  std::size_t bytes() const { return bytes_; }

 private:
  struct Node {
    Stretches throughout, at_any_time;
  };

  // The fewest nodes that together cover the item's life, and their ancestors.
  template <class Visitor>
  void visit(const Lifetime& item, const Visitor& visitor, unsigned node = 1) const {
    const unsigned width = leaves_ / std::bit_floor(node);
    const auto first = static_cast<int>(node * width - leaves_), last = first + static_cast<int>(width) - 1;
    if (last < item.first || first > item.last) return;
    const bool covered = item.first <= first && last <= item.last;
    visitor(node, covered);
    if (covered) return;
    visit(item, visitor, 2 * node);
    visit(item, visitor, 2 * node + 1);
  }

  unsigned leaves_;
  std::vector<Node> nodes_;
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

  int instructions = 1;
  for (const Lifetime& item : lifetimes) instructions = std::max(instructions, item.last + 1);
  Arena saved(instructions), workspace(instructions);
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
