// The rules that rewrite a program's steps into fewer passes over memory.
#pragma once

#include <functional>

#include "passes/lowering.hpp"

namespace twinfuse::layers {

// A place where a rule fits: the same work, as it stands and as the rule would have it.
struct Fusion {
  const char* rule;   // Its name, as it follows a batch norm's in reports.
  std::string layer;  // That norm's path.
  std::size_t member;
  bool crosses;  // From one member into another.
  std::vector<core::Op> apart, fused;
  bool saves_only_a_launch = false;  // Timing cannot tell that from noise.
};

using Accept = std::function<bool(const Fusion&)>;

// Which rules may cross from one member into another.
enum class Reach {
  kNone,
  kMasks,  // Only a data gradient that applies a ReLU's mask, as the graph API's can.
  kAll,    // That also opens the rules that make groups.
};

// Asks `accept` about each place, of which a few depend on the size. It notes in each Member and Crossing
// what became of it.
void fuse(Lowered& lowered, Reach reach, const Accept& accept);

}  // namespace twinfuse::layers
