// What the public handles point to.
#pragma once

#include "runtime/executable.hpp"

namespace twinfuse {

struct Context::Impl : compat::Engine {
  [[gnu::visibility("hidden")]] Impl(compat::Platform on, ContextOptions with);
};

struct Plan::Impl : layers::Executable {
  using Executable::Executable;
};

}  // namespace twinfuse
