// The command line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "train_demo/models.hpp"
#include "twinfuse/context.hpp"

namespace train {

struct Options {
  enum class Action { kTrain, kBenchmark, kHelp, kVersion };

  Action action = Action::kTrain;
  Model model = kModels.front();
  Recipe recipe = model.recipe;
  std::optional<twinfuse::DType> dtype = std::nullopt;
  std::uint64_t seed = 0;
  twinfuse::ContextOptions context = {};
  bool overlap = true;
  bool explain = false;
  bool profile = false;
  bool json = false;

  // For training.
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  bool augment = false;
  std::int64_t max_steps = std::numeric_limits<std::int64_t>::max();

  // For a benchmark.
  int image_size = 224;
  int classes = 1000;

  twinfuse::DType dtype_on(const twinfuse::Context& where) const {
    return dtype.value_or(where.on_gpu() ? twinfuse::DType::kF16 : twinfuse::DType::kF32);
  }
};

// Takes the arguments after the program's name. If a flag is repeated, the last one counts.
Options parse_options(const std::vector<std::string>& arguments);

std::string usage();

}  // namespace train
