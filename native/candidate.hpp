// One of our own kernels, as it is offered for an op. The backend makes a candidate of it, and attaches any
// kFinalize itself.
#pragma once

#include <algorithm>
#include <iterator>

#include "native/kernels.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

using Launcher = std::function<void(const Launch&)>;

struct Kernel {
  std::string name;
  std::size_t workspace_bytes;
  Launcher launch;
  core::Tier tier = core::Tier::kFused;
};

using Kernels = std::vector<Kernel>;

inline void append(Kernels& to, Kernels more) { std::ranges::move(more, std::back_inserter(to)); }

}  // namespace twinfuse::native
