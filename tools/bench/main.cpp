// twinfuse-bench: twinfuse's side of layers.py. Results go to stdout; reports and errors go to stderr.
#include <algorithm>
#include <boost/program_options.hpp>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "changing_shapes.hpp"
#include "layer_timing.hpp"
#include "train_demo/errors.hpp"
#include "workload.hpp"

namespace bench {
namespace {

namespace po = boost::program_options;
using Json = nlohmann::ordered_json;

constexpr int kSuccess = 0, kFailure = 1, kBadInput = 2;
constexpr int kMaxSizes = 10000;

struct Options {
  std::vector<std::string> cases;  // Names, or their beginnings. Empty is all.
  int sizes = kDefaultSizes;
  std::string backend = "auto";
  bool explain = false, json = false, list = false, help = false;
};

po::options_description describe(Options& options) {
  po::options_description all("Usage: twinfuse-bench [options]\n\nTimes layers on the GPU. Options", 100);
  auto add = all.add_options();
  add("case", po::value(&options.cases)->value_name("NAME...")->multitoken(),
      "the cases whose names start so (default: all)");
  add("sizes", po::value(&options.sizes)->value_name("N")->default_value(kDefaultSizes),
      "image sizes in resnet50-shapes");
  add("backend", po::value(&options.backend)->value_name("B"), "auto (default), legacy or graph");
  add("explain", po::bool_switch(&options.explain), "print what each plan runs");
  add("json", po::bool_switch(&options.json), "print each case's result as one JSON object");
  add("list", po::bool_switch(&options.list), "describe the cases in JSON, and run nothing");
  add("help", po::bool_switch(&options.help), "print this");
  return all;
}

// The one without a spec is kShapesCase.
std::vector<LayerCase> chosen_cases(const std::vector<std::string>& prefixes) {
  std::vector<LayerCase> cases(kLayerCases.begin(), kLayerCases.end());
  cases.push_back({kShapesCase, ""});
  std::string names;
  for (const LayerCase& each : cases) names += train::text(names.empty() ? "" : ", ", each.name);
  for (const std::string& prefix : prefixes) {
    if (std::ranges::none_of(cases, [&](const LayerCase& each) { return each.name.starts_with(prefix); })) {
      train::refuse("No case starts with '", prefix, "'; the cases are ", names, ".");
    }
  }
  std::erase_if(cases, [&](const LayerCase& each) {
    const auto matches = [&](const std::string& prefix) { return each.name.starts_with(prefix); };
    return !prefixes.empty() && std::ranges::none_of(prefixes, matches);
  });
  return cases;
}

Json description(const LayerCase& each, int sizes) {
  if (!each.spec.empty()) return {{"case", each.name}, {"spec", each.spec}, {"block", each.block}};
  Json steps = Json::array();
  for (const twinfuse::InputShape& input : shuffled_steps(sizes))
    steps.push_back({input.n, input.h, input.w});
  return {{"case", each.name}, {"steps", steps}};
}

// Each case gets a context of its own and no plan cache, so that it inherits no choice.
train::Device open_device(twinfuse::BackendChoice backend) {
  const auto tell = [](twinfuse::LogLevel, const std::string& message) { std::cerr << message << "\n"; };
  train::Device device({.backend = backend, .cache_directory = "", .log = tell});
  if (!device.context.on_gpu()) {
    throw twinfuse::Error(twinfuse::ErrorCode::kUnavailable,
                          "The benchmark needs a GPU, and got " + device.context.device_description() + ".");
  }
  return device;
}

Json measure(const train::Device& device, const LayerCase& each, const Options& options) {
  std::ostream* explain = options.explain ? &std::cerr : nullptr;
  if (each.block)
    return {{"forward_backward_us", time_block(device, twinfuse::parse_spec(each.spec), explain)}};
  if (!each.spec.empty()) {
    const LayerTimes times = time_layer(device, twinfuse::parse_spec(each.spec), explain);
    return {{"forward_us", times.forward}, {"forward_backward_us", times.forward_backward}};
  }
  const ShapesTimes times = time_changing_shapes(device, shuffled_steps(options.sizes), explain);
  return {{"total_s", times.total},
          {"first_plan_s", times.first_plan},
          {"other_plans_s", times.other_plans},
          {"steps_s", times.steps}};
}

void print(const Json& object) {
  std::cout << object.dump(-1, ' ', false, Json::error_handler_t::replace) << std::endl;
}

void print_figures(std::string_view name, const Json& figures) {
  std::cout << std::left << std::setw(22) << name << std::fixed << std::setprecision(1);
  for (const auto& figure : figures.items()) {
    std::cout << "  " << figure.key() << " " << figure.value().get<double>();
  }
  std::cout << std::endl;
}

// A case that fails does not keep the others from running.
int run(const std::vector<LayerCase>& cases, const Options& options) {
  int status = kSuccess;
  for (const LayerCase& each : cases) {
    const train::Device device = open_device(twinfuse::parse_backend(options.backend));
    const std::string where = device.context.device_description();
    if (!options.json && &each == &cases.front()) std::cout << where << "\n";
    try {
      const Json figures = measure(device, each, options);
      if (options.json) {
        print({{"case", each.name}, {"device", where}, {"figures", figures}});
      } else {
        print_figures(each.name, figures);
      }
    } catch (const std::exception& error) {
      std::cerr << "twinfuse-bench: " << each.name << ": " << error.what() << "\n";
      status = kFailure;
    }
  }
  return status;
}

int execute(int argc, char** argv) {
  Options options;
  const po::options_description flags = describe(options);
  const po::positional_options_description none;
  po::variables_map values;
  po::store(po::command_line_parser(argc, argv).options(flags).positional(none).run(), values);
  po::notify(values);
  if (options.help) {
    std::cout << flags;
    return kSuccess;
  }
  if (options.sizes < 1 || options.sizes > kMaxSizes) {
    train::refuse("--sizes is ", options.sizes, "; it must be from 1 to ", kMaxSizes, ".");
  }
  const std::vector<LayerCase> cases = chosen_cases(options.cases);
  if (!options.list) return run(cases, options);
  for (const LayerCase& each : cases) print(description(each, options.sizes));
  return kSuccess;
}

int failed(const std::exception& error, int status) {
  std::cerr << "twinfuse-bench: " << error.what() << "\n";
  return status;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    return bench::execute(argc, argv);
  } catch (const boost::program_options::error& error) {
    return bench::failed(error, bench::kBadInput);
  } catch (const twinfuse::Error& error) {
    const bool bad_input = error.code() == twinfuse::ErrorCode::kInvalidArgument;
    return bench::failed(error, bad_input ? bench::kBadInput : bench::kFailure);
  } catch (const std::exception& error) {
    return bench::failed(error, bench::kFailure);
  }
}
