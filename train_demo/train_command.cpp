#include "train_demo/command.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/train.hpp"

namespace train {
namespace {

void say_how_it_went(const Device& device, const Options& options, const TrainingResult& result,
                     const twinfuse::CheckSummary& checks, Console& console) {
  if (device.context.on_gpu() || result.state.skipped_steps > 0) {
    console.say(text("Of ", result.state.step, " steps, ", result.counts.replayed,
                     " were replayed as a CUDA graph and ", result.state.skipped_steps,
                     " skipped on an overflow."));
  }
  say_skipped(console, result.skipped_images);
  if (result.counts.checked > 0) {
    console.say(text(checks));
    if (!device.context.on_gpu()) {
      console.say(text("On the CPU the checks compare ", to_string(options.dtype_on(device.context)),
                       " with the f64 oracle. Comparing cuDNN's two APIs takes a GPU."));
    }
  }
  if (result.profile) console.say(text(*result.profile));
}

}  // namespace

ExitStatus train_command(const Command& command) {
  Console& console = command.console;
  TrainingJob job = prepare_training(command.arguments, command.ranks, console);
  const Options& options = job.options;
  const Device device = command.open_device(options);
  const bool planted = options.context.fault.kind != twinfuse::PlantedFault::Kind::kNone;
  if (planted)
    console.say("A fault is planted on purpose. The check should report it, and this run should fail.");
  const TrainingResult result = run_training(device, job, command.ranks, console);
  const StepState& state = result.state;
  const twinfuse::CheckSummary checks = device.context.check_summary();
  say_how_it_went(device, options, result, checks, console);

  const bool in_step = result.failure.empty();  // With the other ranks.
  const std::int64_t comparisons = in_step ? command.ranks.sum(checks.comparisons) : checks.comparisons;
  const std::int64_t mismatches = in_step ? command.ranks.sum(checks.mismatches) : checks.mismatches;
  if (planted && mismatches == 0) console.say("Warning: the planted fault was not caught.");
  std::string failure = result.failure;
  if (result.interrupted && in_step) {
    failure = text("Stopped by a signal after step ", state.step, ", and saved in ", in_quotes(options.out),
                   ". Add --resume to go on.");
  }
  if (failure.empty() && mismatches > 0) failure = "The checks found results that disagree.";
  if (!failure.empty() && (!in_step || command.ranks.is_first())) complain(console, failure);

  if (options.json) {
    Json json{{"steps", state.step},
              {"loss", state.step > 0 ? Json(state.loss) : Json()},
              {"images_per_second", result.images_per_second},
              {"checks", comparisons},
              {"mismatches", mismatches},
              {"checked_steps", result.counts.checked},
              {"replayed_steps", result.counts.replayed},
              {"skipped_steps", state.skipped_steps},
              {"skipped_images", result.skipped_images},
              {"ranks", command.ranks.place().ranks},
              {"resumed_from", job.resumed ? Json(job.resumed->step) : Json()},
              {"interrupted", result.interrupted && in_step},
              {"check", Json::parse(to_json(checks))},
              {"error", failure.empty() ? Json() : Json(failure)}};
    json.update(score_json(result.test));
    if (result.profile) json["profile"] = Json::parse(to_json(*result.profile));
    command.print_json(device, options, json);
  } else if (in_step && !result.interrupted && result.test) {
    command.print(text(
        "Test accuracy ", result.test->describe(job.data.classes.size()), " after ", state.step, " steps",
        result.counts.finished > 0 ? text(", at ", fixed(result.images_per_second, 0), " images/s") : "",
        ".\n"));
  }
  if (!in_step) command.ranks.abort_others(kFailure);
  if (result.interrupted && in_step && mismatches == 0) return kInterrupted;
  return failure.empty() ? kSuccess : kFailure;
}

}  // namespace train
