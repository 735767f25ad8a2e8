#pragma once

#include "compat/check/checker.hpp"
#include "twinfuse/replay.hpp"

namespace twinfuse::compat {

// A layer as it was tuned at one size, for other sizes to follow.
struct Precedent {
  std::string family;  // All of the layer and its options but the size.
  Shape input;
  std::vector<std::vector<int>> forms;  // Of each block.
  std::set<std::string> fusions;        // The names of the accepted ones.
  std::vector<ChoicePtr> choices;       // One for each op.
};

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
  std::list<Precedent> precedents;  // The newest first. Only the holder of a Selector::Session may use them.
  // Writes a new file into options.replay_directory, and returns its name. It is set by api/, which can write
  // files.
  std::function<std::string(const Replay&, const std::string& layer)> write_replay;
};

}  // namespace twinfuse::compat
