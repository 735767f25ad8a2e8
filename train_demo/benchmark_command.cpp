#include "train_demo/benchmark.hpp"
#include "train_demo/command.hpp"
#include "train_demo/errors.hpp"

namespace train {

ExitStatus benchmark_command(const Command& command) {
  const Options options = parse_options(command.arguments);
  Console& console = command.console;
  const Stopwatch since_start;
  const Device device = command.open_device(options);
  const BenchmarkResult result = run_benchmark(device, options, since_start, console);
  if (result.skipped_steps > 0) {
    console.say(text("Warning: ", result.skipped_steps, " of the ", result.steps,
                     " timed steps overflowed, and so skipped the optimizer."));
  }
  const double images_per_second = options.recipe.batch * 1000.0 / result.ms_per_step;
  const twinfuse::CheckSummary checks = device.context.check_summary();
  const std::optional<CheckCost>& cost = result.check_cost;
  if (cost) {
    console.say(text(checks));
    console.say(text("A checked step takes ", fixed(cost->ms_per_checked_step, 1), " ms; the first took ",
                     fixed(cost->first_check_seconds, 1), " s."));
  }
  const double ms_outside_plan =
      result.profile ? result.ms_per_step - result.profile->microseconds / 1000 : 0;
  if (result.profile) {
    console.say(text(*result.profile, "Of the step's ", fixed(result.ms_per_step, 3), " ms, ",
                     fixed(ms_outside_plan, 3), " ms lie outside the plan: the loss, the overflow check",
                     cost ? ", the optimizer and the checks." : " and the optimizer."));
  }
  if (options.json) {
    Json json{{"image_size", options.image_size},
              {"classes", options.classes},
              {"ms_per_step", result.ms_per_step},
              {"peak_bytes", result.peak_bytes},
              {"startup_seconds", result.startup_seconds},
              {"images_per_second", images_per_second},
              {"loss", result.loss},
              {"steps", result.steps},
              {"replayed_steps", result.replayed_steps},
              {"skipped_steps", result.skipped_steps}};
    if (result.profile) json["ms_outside_plan"] = ms_outside_plan;
    if (cost) {
      json.update({{"checked_steps", cost->checked_steps},
                   {"ms_per_checked_step", cost->ms_per_checked_step},
                   {"first_check_seconds", cost->first_check_seconds},
                   {"checks", checks.comparisons},
                   {"skipped_checks", checks.skipped},
                   {"mismatches", checks.mismatches}});
    }
    if (result.profile) json["profile"] = Json::parse(to_json(*result.profile));
    command.print_json(device, options, json);
  } else {
    constexpr double kGiB = 1 << 30;
    command.print(text(fixed(result.ms_per_step, 2), " ms a step, ", fixed(images_per_second, 0),
                       " images/s, peak ", fixed(static_cast<double>(result.peak_bytes) / kGiB, 2),
                       " GiB, start-up ", fixed(result.startup_seconds, 1), " s.\n"));
  }
  if (checks.mismatches == 0) return kSuccess;
  complain(console, "The checks found results that disagree.");
  return kFailure;
}

}  // namespace train
