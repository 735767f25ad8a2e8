// The things that twinfuse-train does, and what they share.
#pragma once

#include <nlohmann/json.hpp>

#include "train_demo/console.hpp"
#include "train_demo/options.hpp"
#include "train_demo/ranks/ranks.hpp"
#include "train_demo/score.hpp"

namespace train {

using Json = nlohmann::ordered_json;

enum ExitStatus { kSuccess = 0, kFailure = 1, kBadInput = 2, kInterrupted = 3 };

struct Command {
  std::vector<std::string> arguments;
  Ranks& ranks;
  Console& console;

  // Says which device it is.
  Device open_device(const Options& options) const;
  // The result, from the first rank alone.
  void print(const std::string& result) const;
  // `results` after the keys that every command has.
  void print_json(const Device& device, const Options& options, const Json& results) const;
};

void complain(Console& console, std::string_view message);
// The keys of a test, which are null without one.
Json score_json(const std::optional<Score>& score);
void say_skipped(Console& console, std::int64_t images);

ExitStatus train_command(const Command& command);
ExitStatus evaluate_command(const Command& command);
ExitStatus predict_command(const Command& command);
ExitStatus benchmark_command(const Command& command);

}  // namespace train
