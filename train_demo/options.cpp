#include "train_demo/options.hpp"

#include <algorithm>
#include <boost/program_options.hpp>
#include <charconv>
#include <map>

#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace po = boost::program_options;

constexpr int kHelpWidth = 100;
constexpr int kMaxBatch = 1 << 20;
constexpr int kMaxImageSize = 4096;
constexpr int kMaxClasses = 1 << 20;
constexpr std::int64_t kMaxEpochs = 1'000'000;
constexpr std::int64_t kMaxSteps = 1'000'000'000'000;
constexpr int kMaxLearningRate = 1'000'000;
constexpr std::int64_t kCheckEveryWithFault = 50;
constexpr std::int64_t kMaxTimedCheckPeriod = 10'000;  // A benchmark lasts several of them.

// Values stay text here, because Boost would read "-1" as a huge unsigned number and "nan" as a rate.
po::typed_value<std::string>* takes(const char* name) { return po::value<std::string>()->value_name(name); }

struct FlagGroups {
  po::options_description general{"Options", kHelpWidth};
  po::options_description training{"Training", kHelpWidth};
  po::options_description benchmark{"Benchmark", kHelpWidth};
  po::options_description all{kHelpWidth};

  FlagGroups() {
    // clang-format off
    general.add_options()
        ("model", takes("NAME"), "resnet8 (default), resnet18, resnet34 or resnet50")
        ("backend", takes("NAME"), "auto (default), legacy, graph or reference (the CPU)")
        ("dtype", takes("TYPE"), "f16 (default on a GPU), bf16 or f32 (default on the CPU)")
        ("batch", takes("N"), "images in a step (default: see below)")
        ("seed", takes("N"), "fixes the initial weights, batches and augmentation (default 0)")
        ("deterministic", "give bit-identical results from run to run")
        ("no-tune", "take the first right plan for each op, not the fastest")
        ("check-every", takes("N"), "in every Nth step, run each op a second way and compare (default 0: never)")
        ("explain", "print what runs for each op, and what was refused")
        ("json", "print the result as one JSON object")
        ("help,h", "print this text")
        ("version", "print the version");
    training.add_options()
        ("data", takes("DIR"), text("MNIST-format files (default ", Options().data.string(), ")").c_str())
        ("epochs", takes("N"), "passes over the training set (default: see below)")
        ("lr", takes("X"), "the peak learning rate (default: see below)")
        ("augment", "flip images, and shift them by up to 2 pixels")
        ("max-steps", takes("N"), "stop early; the learning rate still follows --epochs")
        ("on-mismatch", takes("WHAT"), "stop (default), log, or ban the wrong plan and go on")
        ("replay-dir", takes("DIR"), "on a mismatch, save the layer and its inputs there, for twinfuse check")
        ("plant-fault", takes("KIND[:LAYER]"),
         "make results wrong on purpose, to watch the check catch it: border-row or biased-variance, "
         "everywhere or in a layer such as layer2.0; turns checking on");
    benchmark.add_options()
        ("benchmark", "time the training step on a random batch")
        ("image-size", takes("N"), text("pixels a side (default ", Options().image_size, ")").c_str())
        ("classes", takes("N"), text("outputs of the last layer (default ", Options().classes, ")").c_str());
    // clang-format on
    all.add(general).add(training).add(benchmark);
  }
};

// The flags that were given, and their values.
class Flags {
 public:
  Flags(const std::vector<std::string>& arguments, const po::options_description& known) {
    constexpr int kStyle = po::command_line_style::unix_style & ~po::command_line_style::allow_guessing;
    try {
      const po::parsed_options parsed = po::command_line_parser(arguments).options(known).style(kStyle).run();
      for (const po::option& flag : parsed.options) {
        const std::string value = flag.value.empty() ? "" : flag.value.front();
        if (flag.position_key >= 0) refuse("The argument '", value, "' belongs to no flag; see --help.");
        if (value.starts_with("--")) refuse("--", flag.string_key, " needs a value before ", value, ".");
        values_[flag.string_key] = value;
      }
    } catch (const po::error& error) {
      refuse("The command line is wrong: ", error.what(), "; see --help.");
    }
  }

  bool has(const std::string& name) const { return values_.contains(name); }
  const std::string& operator[](const std::string& name) const { return values_.at(name); }

  // Leaves `number` as it is if the flag was not given.
  template <class T>
  void read_whole(const std::string& name, T& number, std::type_identity_t<T> low,
                  std::type_identity_t<T> high) const {
    if (has(name) && !(parse(name, number) && number >= low && number <= high)) {
      refuse("--", name, " must be a whole number from ", low, " to ", high, ", not '", (*this)[name], "'.");
    }
  }

  void read_positive(const std::string& name, double& number, int high) const {
    if (has(name) && !(parse(name, number) && static_cast<float>(number) > 0 && number <= high)) {
      refuse("--", name, " must be a number above 0 and at most ", high, ", not '", (*this)[name], "'.");
    }
  }

  void forbid(const po::options_description& group, std::string_view when) const {
    for (const auto& flag : group.options()) {
      if (has(flag->long_name())) refuse("--", flag->long_name(), " does not apply ", when, ".");
    }
  }

 private:
  template <class T>
  bool parse(const std::string& name, T& number) const {
    const std::string& value = (*this)[name];
    const char* const end = value.data() + value.size();
    const std::from_chars_result result = std::from_chars(value.data(), end, number);
    return result.ec == std::errc() && result.ptr == end;
  }

  std::map<std::string, std::string> values_;
};

twinfuse::DType parse_training_dtype(const std::string& value) {
  using twinfuse::DType;
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    if (value == to_string(dtype)) return dtype;
  }
  refuse("--dtype must be f16, bf16 or f32, not '", value, "'.");
}

twinfuse::OnMismatch parse_on_mismatch(const std::string& value) {
  if (value == "stop") return twinfuse::OnMismatch::kThrow;
  if (value == "log") return twinfuse::OnMismatch::kLog;
  if (value == "ban") return twinfuse::OnMismatch::kBan;
  refuse("--on-mismatch must be stop, log or ban, not '", value, "'.");
}

twinfuse::PlantedFault parse_fault(const std::string& value) {
  const std::size_t colon = value.find(':');
  const std::string kind = value.substr(0, colon);
  const std::string layer = colon == std::string::npos ? "" : value.substr(colon + 1);
  if (!value.ends_with(':')) {
    if (kind == "border-row") return {twinfuse::PlantedFault::Kind::kBorderRow, layer};
    if (kind == "biased-variance") return {twinfuse::PlantedFault::Kind::kBiasedVariance, layer};
  }
  refuse("--plant-fault must be border-row or biased-variance, with an optional :LAYER, not '", value, "'.");
}

void read_checking(const Flags& flags, twinfuse::ContextOptions& context) {
  flags.read_whole("check-every", context.check_every, 0, kMaxSteps);
  if (flags.has("plant-fault")) {
    context.fault = parse_fault(flags["plant-fault"]);
    if (context.check_every == 0) context.check_every = kCheckEveryWithFault;
  }
  if (flags.has("on-mismatch")) {
    context.on_mismatch = parse_on_mismatch(flags["on-mismatch"]);
    if (context.check_every == 0) refuse("--on-mismatch does not apply without --check-every.");
  }
  if (flags.has("replay-dir")) {
    context.replay_directory = flags["replay-dir"];
    if (context.replay_directory.empty()) refuse("--replay-dir is empty; give a folder's name.");
    if (context.check_every == 0) refuse("--replay-dir does not apply without --check-every.");
  }
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments) {
  const FlagGroups groups;
  const Flags flags(arguments, groups.all);
  if (flags.has("help")) return {.action = Options::Action::kHelp};
  if (flags.has("version")) return {.action = Options::Action::kVersion};

  Options options{.model = flags.has("model") ? find_model(flags["model"]) : kModels.front()};
  if (flags.has("backend")) options.context.backend = twinfuse::parse_backend(flags["backend"]);
  if (flags.has("dtype")) options.dtype = parse_training_dtype(flags["dtype"]);
  flags.read_whole("batch", options.recipe.batch, 1, kMaxBatch);
  flags.read_whole("seed", options.seed, 0, std::numeric_limits<std::uint64_t>::max());
  options.context.deterministic = flags.has("deterministic");
  options.context.tune = !flags.has("no-tune");
  options.explain = flags.has("explain");
  options.json = flags.has("json");

  if (flags.has("benchmark")) {
    flags.forbid(groups.training, "to --benchmark");
    options.action = Options::Action::kBenchmark;
    flags.read_whole("image-size", options.image_size, 1, kMaxImageSize);
    flags.read_whole("classes", options.classes, 2, kMaxClasses);
    flags.read_whole("check-every", options.context.check_every, 0, kMaxTimedCheckPeriod);
    options.context.on_mismatch = twinfuse::OnMismatch::kLog;
    return options;
  }

  flags.forbid(groups.benchmark, "without --benchmark");
  if (flags.has("data")) options.data = flags["data"];
  flags.read_whole("epochs", options.recipe.epochs, 1, kMaxEpochs);
  flags.read_positive("lr", options.recipe.learning_rate, kMaxLearningRate);
  options.augment = flags.has("augment");
  flags.read_whole("max-steps", options.max_steps, 1, kMaxSteps);
  read_checking(flags, options.context);
  return options;
}

std::string usage() {
  std::string defaults;
  for (const Model& model : kModels) {
    defaults += text("  ", model.name, ": --epochs ", model.recipe.epochs, " --batch ", model.recipe.batch,
                     " --lr ", model.recipe.learning_rate, "\n");
  }
  return text("Usage: twinfuse-train [options]              train a ResNet\n",
              "       twinfuse-train --benchmark [options]  time its training step\n", FlagGroups().all,
              "\nDefaults by model:\n", defaults,
              "\nExit status: 0 for success, 1 for a mismatch or a failed run, 2 for bad input.\n");
}

}  // namespace train
