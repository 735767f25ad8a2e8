// twinfuse-train: runs what the command line asks for, prints the result, and picks the exit status.
#include <iostream>
#include <nlohmann/json.hpp>

#include "train_demo/benchmark.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/train.hpp"

namespace train {
namespace {

using Json = nlohmann::ordered_json;

enum ExitStatus { kSuccess = 0, kFailure = 1, kBadInput = 2 };

constexpr double kGiB = 1 << 30;

void complain(Console& console, std::string_view message) { console.say(text("twinfuse-train: ", message)); }

Device open_device(const Options& options, Console& console) {
  twinfuse::ContextOptions context = options.context;
  context.log = [&console](twinfuse::LogLevel level, const std::string& message) {
    console.say(text(level == twinfuse::LogLevel::kWarning ? "Warning: " : "", message));
  };
  Device device(context);
  console.say(text("Device: ", device.context.device_description()));
  return device;
}

void print_json(const Device& device, const Options& options, const Json& results) {
  Json json{{"backend", to_string(device.context.backend())},
            {"device", device.context.device_description()},
            {"model", options.model.name},
            {"dtype", to_string(options.dtype_on(device.context))},
            {"batch", options.recipe.batch}};
  json.update(results);
  std::cout << json.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

ExitStatus train_command(const Options& options, Console& console) {
  const Dataset data = read_mnist(options.data, options.recipe.batch);
  const Device device = open_device(options, console);
  const bool planted = options.context.fault.kind != twinfuse::PlantedFault::Kind::kNone;
  if (planted)
    console.say("A fault is planted on purpose. The check should report it, and this run should fail.");
  const TrainingResult result = run_training(device, options, data, console);
  const StepState& state = result.state;
  const twinfuse::CheckSummary checks = device.context.check_summary();

  if (device.context.on_gpu() || state.skipped_steps > 0) {
    console.say(text("Of ", result.counts.finished, " steps, ", result.counts.replayed,
                     " were replayed as a CUDA graph and ", state.skipped_steps, " skipped on an overflow."));
  }
  if (result.counts.checked > 0) {
    console.say(text(checks));
    if (!device.context.on_gpu()) {
      console.say(text("On the CPU the checks compare ", to_string(options.dtype_on(device.context)),
                       " with the f64 oracle. Comparing cuDNN's two APIs takes a GPU."));
    }
  }
  if (planted && checks.mismatches == 0) console.say("Warning: the planted fault was not caught.");
  std::string failure = result.failure;
  if (failure.empty() && checks.mismatches > 0) failure = "The checks found results that disagree.";
  if (!failure.empty()) complain(console, failure);

  if (options.json) {
    print_json(device, options,
               {{"steps", result.counts.finished},
                {"loss", state.step > 0 ? Json(state.loss) : Json()},
                {"test_accuracy", result.test_accuracy ? Json(*result.test_accuracy) : Json()},
                {"images_per_second", result.images_per_second},
                {"checks", checks.comparisons},
                {"mismatches", checks.mismatches},
                {"checked_steps", result.counts.checked},
                {"replayed_steps", result.counts.replayed},
                {"skipped_steps", state.skipped_steps},
                {"check", Json::parse(to_json(checks))},
                {"error", failure.empty() ? Json() : Json(failure)}});
  } else if (result.failure.empty() && result.test_accuracy) {
    std::cout << "Test accuracy " << fixed(100 * *result.test_accuracy, 2) << "% after " << state.step
              << " steps, at " << fixed(result.images_per_second, 0) << " images/s.\n";
  }
  return failure.empty() ? kSuccess : kFailure;
}

ExitStatus benchmark_command(const Options& options, Console& console) {
  const Stopwatch since_start;
  const Device device = open_device(options, console);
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
    if (cost) {
      json.update({{"checked_steps", cost->checked_steps},
                   {"ms_per_checked_step", cost->ms_per_checked_step},
                   {"first_check_seconds", cost->first_check_seconds},
                   {"checks", checks.comparisons},
                   {"skipped_checks", checks.skipped},
                   {"mismatches", checks.mismatches}});
    }
    print_json(device, options, json);
  } else {
    std::cout << fixed(result.ms_per_step, 2) << " ms a step, " << fixed(images_per_second, 0)
              << " images/s, peak " << fixed(static_cast<double>(result.peak_bytes) / kGiB, 2)
              << " GiB, start-up " << fixed(result.startup_seconds, 1) << " s.\n";
  }
  if (checks.mismatches == 0) return kSuccess;
  complain(console, "The checks found results that disagree.");
  return kFailure;
}

ExitStatus run(const Options& options, Console& console) {
  ExitStatus status = kSuccess;
  switch (options.action) {
    case Options::Action::kTrain:
      status = train_command(options, console);
      break;
    case Options::Action::kBenchmark:
      status = benchmark_command(options, console);
      break;
    case Options::Action::kHelp:
      std::cout << usage();
      break;
    case Options::Action::kVersion:
      std::cout << "twinfuse-train " << twinfuse::version() << '\n';
      break;
  }
  if (!std::cout.flush()) fail("The result could not be written to standard output.");
  return status;
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  train::Console console = train::Console::standard();
  try {
    return train::run(train::parse_options({argv + 1, argv + argc}), console);
  } catch (const twinfuse::Error& error) {
    train::complain(console, error.what());
    return error.code() == twinfuse::ErrorCode::kInvalidArgument ? train::kBadInput : train::kFailure;
  } catch (const std::bad_alloc&) {
    train::complain(console, "The host ran out of memory.");
  } catch (const std::exception& error) {
    train::complain(console, error.what());
  }
  return train::kFailure;
}
