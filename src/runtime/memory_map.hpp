// Places tensors in the saved buffer and the workspace, so that those never alive together share memory.
#pragma once

#include <cstddef>
#include <vector>

namespace twinfuse::layers {

struct Lifetime {
  std::size_t bytes = 0;
  int first = 0, last = 0;  // Instructions, both included. The backward pass follows the forward one.
  bool saved = false;       // It has to survive from forward to backward.
};

struct Place {
  bool in_saved = false;
  std::size_t offset = 0;
};

struct MemoryMap {
  std::vector<Place> places;  // One for each lifetime.
  std::size_t saved_bytes = 0;
  std::size_t workspace_bytes = 0;
};

// Temporaries also use the parts of the saved buffer that are not yet, or no longer, alive.
MemoryMap map_memory(const std::vector<Lifetime>& lifetimes);

}  // namespace twinfuse::layers
