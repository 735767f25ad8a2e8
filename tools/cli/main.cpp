// The twinfuse command. Results go to stdout; messages and errors go to stderr.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <new>
#include <nlohmann/json.hpp>

#include "arguments.hpp"
#include "twinfuse/twinfuse.hpp"

namespace twinfuse::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSuccess = 0, kFailure = 1, kBadInput = 2;

void print(const Json& object) {
  std::cout << object.dump(-1, ' ', false, Json::error_handler_t::replace) << "\n";
}

template <class Report>
void show(const Report& report, bool json) {
  if (json) {
    std::cout << to_json(report) << "\n";
  } else {
    std::cout << report;
  }
}

bool same_file(const std::string& one, const std::string& other) {
  std::error_code missing;
  return std::filesystem::equivalent(one, other, missing);
}

void tell(LogLevel level, const std::string& message) {
  std::cerr << (level == LogLevel::kWarning ? "twinfuse: warning: " : "twinfuse: ") << message << "\n";
}

// A mistyped file name should get an error about a file, and a mistyped spec one about a spec.
bool names_a_file(const std::string& subject) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(subject, ignored) || subject.ends_with(".safetensors") ||
         (subject.find('=') == std::string::npos && subject.find_first_of("/.") != std::string::npos);
}

Replay problem_to_check(const Arguments& arguments) {
  if (names_a_file(arguments.subject)) {
    if (arguments.seed) reject("--seed is for generated inputs, and a replay file brings its own.");
    if (arguments.data) reject("--data is for generated inputs, and a replay file brings its own.");
    if (arguments.save && same_file(*arguments.save, arguments.subject)) {
      reject("--save is the file being checked, '" + arguments.subject + "', whose results would be lost.");
    }
    return read_replay(arguments.subject);
  }
  const Spec spec = parse_spec(arguments.subject);
  return {spec, generate_inputs_of_kind(spec, arguments.seed.value_or(0),
                                        arguments.data.value_or(InputKind::kNoise))};
}

int check(const Arguments& arguments) {
  const Replay problem = problem_to_check(arguments);
  // First, so that the file is there even if the check dies.
  if (arguments.save) write_replay(*arguments.save, problem);
  const LayerCheck result =
      check_layer(problem.spec, problem.tensors, {arguments.backends, arguments.context});
  show(result, arguments.json);
  if (arguments.save) {
    write_replay(*arguments.save, {problem.spec, with_results(problem.tensors, result.backends.front())});
  }
  if (result.passed && arguments.context.fault.kind != PlantedFault::Kind::kNone) {
    tell(LogLevel::kWarning, "The planted fault changed the results by less than rounding may.");
  }
  return result.passed ? kSuccess : kFailure;
}

int explain(const Arguments& arguments) {
  const Spec spec = parse_spec(arguments.subject);
  const Context context(arguments.context);
  const PlanReport report = context.plan(spec.layer, spec.input, {.tf32 = spec.tf32}).report();
  if (!arguments.profile) {
    show(report, arguments.json);
  } else if (arguments.json) {
    Json both = Json::parse(to_json(report));
    both["profile"] = Json::parse(to_json(profile(context, spec)));
    print(both);
  } else {
    std::cout << report << "\n" << profile(context, spec);
  }
  return kSuccess;
}

int run(const Arguments& arguments) {
  const Spec spec = parse_spec(arguments.subject);
  if (same_file(arguments.in, arguments.out)) {
    reject("--out is the same file as --in, '" + arguments.in + "', whose inputs would be lost.");
  }
  const TensorFile inputs = read_tensor_file(arguments.in);
  const Context context(arguments.context);
  const TensorFile results = run_layer(context, spec, inputs);
  write_tensor_file(arguments.out, results);

  std::vector<std::string> names;
  names.reserve(results.tensors.size());
  for (const auto& entry : results.tensors) names.push_back(entry.first);
  if (arguments.json) {
    print({{"spec", to_string(spec)},
           {"backend", to_string(context.backend())},
           {"device", context.device_description()},
           {"out", arguments.out},
           {"tensors", names}});
  } else {
    std::cout << "Ran " << to_string(context.backend()) << " on " << context.device_description()
              << ", and wrote " << arguments.out << ":\n";
    for (const std::string& name : names) std::cout << "  " << name << "\n";
  }
  return kSuccess;
}

int dispatch(Arguments arguments) {
  arguments.context.log = tell;
  if (arguments.command == Command::kCheck) return check(arguments);
  if (arguments.command == Command::kExplain) return explain(arguments);
  if (arguments.command == Command::kRun) return run(arguments);
  if (arguments.command == Command::kDoctor) {
    show(diagnose(), arguments.json);
  } else if (arguments.command == Command::kHelp) {
    std::cout << help_text();
  } else if (arguments.json) {
    print({{"version", version()}});
  } else {
    std::cout << "twinfuse " << version() << "\n";
  }
  return kSuccess;
}

int execute(const std::vector<std::string>& words) {
  const auto failed = [&](const std::string& sentence, int status) {
    std::cerr << "twinfuse: " << sentence << "\n";
    if (std::ranges::count(words, "--json") > 0) print({{"error", sentence}});
    return status;
  };
  try {
    const int status = dispatch(parse_arguments(words));
    return std::cout.flush() ? status : failed("The result could not be written to stdout.", kFailure);
  } catch (const Error& error) {
    return failed(error.what(), error.code() == ErrorCode::kInvalidArgument ? kBadInput : kFailure);
  } catch (const std::bad_alloc&) {
    return failed("The host is out of memory. Use a smaller batch.", kFailure);
  } catch (const std::exception& error) {
    return failed(error.what(), kFailure);
  }
}

}  // namespace
}  // namespace twinfuse::cli

int main(int argc, char** argv) { return twinfuse::cli::execute({argv + std::min(argc, 1), argv + argc}); }
