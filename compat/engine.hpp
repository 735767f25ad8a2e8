#pragma once

#include "compat/checker.hpp"

namespace twinfuse::compat {

// What a context and its plans share.
struct Engine {
  Engine(Platform on, ContextOptions with) : options(std::move(with)), platform(std::move(on)) {}

  Policy policy() const {
    // The CPU has one plan for each op, so there is nothing to time.
    const bool tune = options.tune && !options.deterministic && platform.choice != BackendChoice::kReference;
    return {platform.choice == BackendChoice::kAuto ? "" : std::string(to_string(platform.choice)), tune};
  }

  const ContextOptions options;
  const Platform platform;
  Selector selector{platform, options};
  Checker checker{platform, options, selector};
};

}  // namespace twinfuse::compat
