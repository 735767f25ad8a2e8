// What a command starts from: its flags, its data, and the files that it builds on.
#pragma once

#include <memory>
#include <optional>

#include "train_demo/batches.hpp"
#include "train_demo/saving/run_folder.hpp"
#include "train_demo/saving/saved_model.hpp"

namespace train {

struct TrainingJob {
  Options options = {};
  Dataset data = {};
  Architecture architecture = {};
  Tensors tensors = {};  // To start from.
  std::optional<StepState> resumed = std::nullopt;
  std::unique_ptr<RunFolder> folder = {};  // With --out, on the first rank.
};

// Refuses whatever would not train, or would not continue the run that it is to resume.
// It changes no file.
TrainingJob prepare_training(const std::vector<std::string>& arguments, Ranks& ranks, Console& console);

void say_warnings(const Dataset& data, Console& console);

// Parses again, with the file's model and `defaults`. Refuses a --model that is another.
Options options_for(const SavedModel& saved, const std::vector<std::string>& arguments,
                    FlagValues defaults = {});

BatchOptions batch_options(const Options& options, const Place& place);

}  // namespace train
