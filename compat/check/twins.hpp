// The second way in which a check runs each live kernel's op.
#pragma once

#include <mutex>
#include <unordered_map>

#include "compat/select/selector.hpp"
#include "ops/group.hpp"

namespace twinfuse::compat {

// Of one op, or of one member of a group.
struct Twin {
  // Tensor i is the twin's copy of port i, and tensor old_values(port) is for a port that the op updates.
  static constexpr int old_values(core::Port port) { return core::kPortCount + static_cast<int>(port); }

  core::Member member;
  KernelPtr lead = nullptr;  // What makes it another backend's. Null if the definition stands in.
  std::vector<Instruction> instructions = {};
  std::vector<std::size_t> tensor_bytes = {};
  std::vector<core::PortInfo> ports = {};
};

using TwinsPtr = std::shared_ptr<const std::vector<Twin>>;  // One for each member of a kernel's op.

// Keeps a twin for as long as its live kernel exists and nothing in it is banned.
class Twins {
 public:
  using ByKernel = std::unordered_map<const Kernel*, TwinsPtr>;

  explicit Twins(Selector& selector) : selector_(selector) {}

  // A kernel is missing if there was no memory to plan its twin.
  ByKernel of(const std::vector<const Instruction*>& instructions);
  // Any right way to run the op alone. It has no lead, and no instructions if there is no way.
  Twin stand_in(const core::Member& member);

 private:
  struct Kept {
    std::weak_ptr<const Kernel> live;
    TwinsPtr twins;
  };

  void forget_stale();

  Selector& selector_;
  std::mutex mutex_;
  std::unordered_map<const Kernel*, Kept> kept_;
};

}  // namespace twinfuse::compat
