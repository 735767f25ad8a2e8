// The command line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train_demo/models.hpp"
#include "twinfuse/context.hpp"

namespace train {

// By name, without the dashes. A switch has one of these two values.
using FlagValues = std::map<std::string, std::string>;
inline const std::string kOn = "true", kOff = "false";

// Of the flags that a run keeps: these may differ between ranks, and stay out of the model's file.
inline bool is_local_path(std::string_view flag) { return flag == "data" || flag == "replay-dir"; }

struct Options {
  enum class Action { kTrain, kEvaluate, kPredict, kBenchmark, kHelp, kVersion };

  Action action = Action::kTrain;
  Model model = kModels.front();
  Recipe recipe = model.recipe;
  std::optional<twinfuse::DType> dtype = std::nullopt;
  std::uint64_t seed = 0;
  twinfuse::ContextOptions context = {};
  int image_size = 0;  // Zero lets the data or the saved model decide.
  bool overlap = true;
  bool explain = false;
  bool profile = false;
  bool json = false;

  // For all but a benchmark.
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::filesystem::path out = {};
  std::filesystem::path init = {};
  int workers = 0;  // Zero is this rank's share of the cores.
  int timeout_seconds = 900;

  // For training.
  Schedule::Kind schedule = Schedule::Kind::kTriangle;
  double warm_up = Schedule().rise;  // As a share of the epochs.
  double weight_decay = kWeightDecay;
  bool spare_norms_and_biases = false;
  double label_smoothing = 0;
  bool augment = false;
  std::int64_t max_steps = std::numeric_limits<std::int64_t>::max();
  bool resume = false;
  bool overwrite = false;
  std::int64_t save_every = 0;
  std::int64_t log_every = 20;
  bool freeze_bn = false;
  bool sync_bn = false;
  FlagValues kept = {};  // The flags that a resumed run takes over.

  std::vector<std::filesystem::path> images = {};  // To predict.
  int classes = 1000;                              // For a benchmark.

  twinfuse::DType dtype_on(const twinfuse::Context& where) const {
    return dtype.value_or(where.on_gpu() ? twinfuse::DType::kF16 : twinfuse::DType::kF32);
  }
};

// Takes the arguments after the program's name. If a flag is repeated, the last one counts.
// They override a config file, which overrides `defaults`.
Options parse_options(const std::vector<std::string>& arguments, const FlagValues& defaults = {});

std::string usage();

}  // namespace train
