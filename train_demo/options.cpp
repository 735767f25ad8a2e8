#include "train_demo/options.hpp"

#include <array>
#include <boost/program_options/value_semantic.hpp>

#include "train_demo/config_file.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/flags.hpp"

namespace train {
namespace {

namespace po = boost::program_options;

constexpr int kHelpWidth = 100;
constexpr int kMaxBatch = 1 << 20;
constexpr int kBenchmarkImageSize = 224;
constexpr int kMaxWorkers = 1024;
constexpr int kMaxTimeout = 1'000'000;
constexpr int kFineTuningRateDivisor = 10;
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
  po::options_description files{"Data and models", kHelpWidth};
  po::options_description training{"Training", kHelpWidth};
  po::options_description benchmark{"Benchmark", kHelpWidth};
  po::options_description all{kHelpWidth};

  FlagGroups() {
    // clang-format off
    general.add_options()
        ("model", takes("NAME"), "resnet8 (default), resnet18, resnet34, resnet50, resnet50d, resnet101 or resnet152")
        ("backend", takes("NAME"), "auto (default), legacy, graph or reference (the CPU)")
        ("dtype", takes("TYPE"), "f16 (default on a GPU), bf16 or f32 (default on the CPU)")
        ("batch", takes("N"), "images in a step, on each rank (default: see below)")
        ("image-size", takes("N"), "pixels a side, for image files and --benchmark (default 224; small files of one size keep it)")
        ("seed", takes("N"), "fixes the initial weights, batches and augmentation (default 0)")
        ("deterministic", "give bit-identical results from run to run")
        ("no-tune", "take the first right plan for each op, not the fastest")
        ("no-tf32", "in f32 on a GPU, multiply in full precision")
        ("no-overlap", "keep weight gradients on the same stream as the rest")
        ("check-every", takes("N"), "in every Nth step, run each op a second way and compare (default 0: never)")
        ("explain", "print what runs for each op, and what was refused")
        ("profile", "at the end, print each op's time and its distance from its roofline")
        ("json", "print the result as one JSON object")
        ("config", takes("FILE"), "read flags from an INI file; the command line overrides it")
        ("help,h", "print this text")
        ("version", "print the version");
    files.add_options()
        ("data", takes("DIR"),
         text("MNIST-format files, CIFAR binaries, or one folder of images for each class (default ",
              Options().data.string(), ")").c_str())
        ("out", takes("DIR"), "the run's folder, for its checkpoint, model and metrics (default: save nothing)")
        ("init", takes("FILE"), "safetensors weights of twinfuse-train, torchvision or timm; training gives other classes a new head")
        ("evaluate", "print the test accuracy of the model of --init or --out")
        ("predict", po::value<std::vector<std::string>>()->multitoken()->value_name("IMAGE..."),
         "classify these files with the model of --init or --out")
        ("workers", takes("N"), "threads that decode images (default: this rank's share of the cores)")
        ("timeout", takes("SECONDS"),
         text("under mpirun, end the job if a rank is stuck that long (default ", Options().timeout_seconds, ")").c_str());
    training.add_options()
        ("epochs", takes("N"), "passes over the training set (default: see below)")
        ("lr", takes("X"), "the peak learning rate (default: see below)")
        ("schedule", takes("NAME"), "how the learning rate falls from its peak: triangle (default), cosine or step")
        ("warmup-epochs", takes("X"), "how long it rises first (default: a fifth of the run for triangle, else 0)")
        ("weight-decay", takes("X"), text("the L2 penalty (default ", kWeightDecay, ")").c_str())
        ("spare-norms-and-biases", "leave batch norms and biases out of the weight decay")
        ("label-smoothing", takes("X"), "the share of each label that is spread over all classes (default 0)")
        ("augment", "flip images, and shift them by up to 2 pixels or, from image files, crop them at random")
        ("max-steps", takes("N"), "stop early; the learning rate still follows --epochs")
        ("resume", "continue the run in --out, or start it if it has no checkpoint yet")
        ("overwrite", "replace the run in --out")
        ("save-every", takes("N"), "save every N steps, besides after each epoch and every 10 minutes")
        ("log-every", takes("N"), text("steps between lines of metrics (default ", Options().log_every, ")").c_str())
        ("freeze-bn", "with --init, normalize with its running statistics and leave them as they are")
        ("sync-bn", "under mpirun, take batch statistics over all ranks")
        ("on-mismatch", takes("WHAT"), "stop (default), log, or ban the wrong plan and go on")
        ("replay-dir", takes("DIR"), "on a mismatch, save the layer and its inputs there, for twinfuse check")
        ("plant-fault", takes("KIND[:LAYER]"),
         "make results wrong on purpose, to watch the check catch it: border-row, biased-variance, "
         "unrounded-statistics or wrong-wiring, everywhere or in a layer such as layer2.0; turns checking on");
    benchmark.add_options()
        ("benchmark", "time the training step on a random batch")
        ("classes", takes("N"), text("outputs of the last layer (default ", Options().classes, ")").c_str());
    // clang-format on
    all.add(general).add(files).add(training).add(benchmark);
  }
};

twinfuse::DType parse_training_dtype(const std::string& value) {
  using twinfuse::DType;
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    if (value == to_string(dtype)) return dtype;
  }
  refuse("--dtype must be f16, bf16 or f32, not '", value, "'.");
}

Schedule::Kind parse_schedule(const std::string& value) {
  if (value == "triangle") return Schedule::Kind::kTriangle;
  if (value == "cosine") return Schedule::Kind::kCosine;
  if (value == "step") return Schedule::Kind::kStep;
  refuse("--schedule must be triangle, cosine or step, not '", value, "'.");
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
    if (kind == "unrounded-statistics") return {twinfuse::PlantedFault::Kind::kUnroundedStatistics, layer};
    if (kind == "wrong-wiring") return {twinfuse::PlantedFault::Kind::kWrongWiring, layer};
  }
  refuse(
      "--plant-fault must be border-row, biased-variance, unrounded-statistics or wrong-wiring, with an "
      "optional :LAYER, not '",
      value, "'.");
}

void read_checking(const Flags& flags, twinfuse::ContextOptions& context) {
  flags.read_whole("check-every", context.check_every, 0, kMaxSteps);
  if (flags.has("plant-fault")) {
    context.fault = parse_fault(flags["plant-fault"]);
    if (context.check_every == 0) context.check_every = kCheckEveryWithFault;
  }
  if (flags.has("on-mismatch")) {
    context.on_mismatch = parse_on_mismatch(flags["on-mismatch"]);
    if (context.check_every == 0) flags.forbid("on-mismatch", "without --check-every");
  }
  std::filesystem::path replays;
  flags.read_path("replay-dir", replays);
  context.replay_directory = replays;
  if (context.check_every == 0) flags.forbid("replay-dir", "without --check-every");
}

void read_general(const Flags& flags, Options& options) {
  if (flags.has("backend")) options.context.backend = twinfuse::parse_backend(flags["backend"]);
  if (flags.has("dtype")) options.dtype = parse_training_dtype(flags["dtype"]);
  flags.read_whole("batch", options.recipe.batch, 1, kMaxBatch);
  flags.read_whole("image-size", options.image_size, 1, kMaxInputSide);
  flags.read_whole("seed", options.seed, 0, std::numeric_limits<std::uint64_t>::max());
  options.context.deterministic = flags.is_on("deterministic");
  options.context.tune = !flags.is_on("no-tune");
  options.context.tf32 = !flags.is_on("no-tf32");
  options.overlap = !flags.is_on("no-overlap");
  options.explain = flags.is_on("explain");
  options.profile = flags.is_on("profile");
  options.json = flags.is_on("json");
}

void read_benchmark(const Flags& flags, Options& options) {
  options.action = Options::Action::kBenchmark;
  if (options.image_size == 0) options.image_size = kBenchmarkImageSize;
  flags.read_whole("classes", options.classes, 2, kMaxClasses);
  flags.read_whole("check-every", options.context.check_every, 0, kMaxTimedCheckPeriod);
  options.context.on_mismatch = twinfuse::OnMismatch::kLog;
}

void read_files(const Flags& flags, Options& options) {
  flags.read_path("data", options.data);
  flags.read_path("out", options.out);
  flags.read_path("init", options.init);
  flags.read_whole("workers", options.workers, 1, kMaxWorkers);
  flags.read_whole("timeout", options.timeout_seconds, 1, kMaxTimeout);
}

void read_inference(const Flags& flags, const FlagGroups& groups, Options& options) {
  const bool predicts = flags.has("predict");
  const std::string when = predicts ? "to --predict" : "to --evaluate";
  options.action = predicts ? Options::Action::kPredict : Options::Action::kEvaluate;
  options.images = {flags.list().begin(), flags.list().end()};
  flags.forbid(groups.training, when);
  for (const char* name : {"check-every", "profile", "seed"}) flags.forbid(name, when);
  if (predicts) flags.forbid("evaluate", when);
  if (flags.on_command_line("init")) flags.forbid("out", "beside --init, which already names the model");
  // A config file's `init` is what its run started from, not what it made.
  if (!flags.on_command_line("init") && !options.out.empty()) options.init = options.out;
  if (options.init.empty()) refuse("Name the model to use with --init FILE or --out DIR.");
  options.context.tune = false;  // Tuning would take longer than it saves.
}

// With the recipe written out, so that a later version's defaults cannot change a run.
FlagValues kept_flags(const Flags& flags, const Options& options) {
  std::array<char, 32> rate{};
  FlagValues kept{
      {"model", std::string(options.model.name)},
      {"data", std::filesystem::absolute(options.data)},
      {"epochs", text(options.recipe.epochs)},
      {"lr", {rate.data(), std::to_chars(rate.begin(), rate.end(), options.recipe.learning_rate).ptr}},
      {"seed", text(options.seed)}};
  for (const char* name :
       {"backend", "dtype", "image-size", "deterministic", "no-tune", "no-tf32", "no-overlap", "augment",
        "freeze-bn", "sync-bn", "check-every", "on-mismatch", "save-every", "log-every", "schedule",
        "warmup-epochs", "weight-decay", "spare-norms-and-biases", "label-smoothing"}) {
    if (flags.has(name)) kept[name] = flags[name];
  }
  if (flags.has("replay-dir"))
    kept["replay-dir"] = std::filesystem::absolute(options.context.replay_directory);
  return kept;
}

void read_recipe(const Flags& flags, Options& options) {
  flags.read_whole("epochs", options.recipe.epochs, 1, kMaxEpochs);
  if (!options.init.empty()) options.recipe.learning_rate /= kFineTuningRateDivisor;
  flags.read_positive("lr", options.recipe.learning_rate, kMaxLearningRate);
  if (flags.has("schedule")) options.schedule = parse_schedule(flags["schedule"]);
  if (options.schedule != Schedule::Kind::kTriangle || flags.has("warmup-epochs")) {
    double epochs = 0;
    flags.read_number("warmup-epochs", epochs, kMaxEpochs);
    options.warm_up = epochs / static_cast<double>(options.recipe.epochs);
  }
  flags.read_number("weight-decay", options.weight_decay, 1);
  options.spare_norms_and_biases = flags.is_on("spare-norms-and-biases");
  flags.read_number("label-smoothing", options.label_smoothing, 1);
}

void read_training(const Flags& flags, Options& options) {
  read_recipe(flags, options);
  flags.read_whole("max-steps", options.max_steps, 1, kMaxSteps);
  flags.read_whole("save-every", options.save_every, 1, kMaxSteps);
  flags.read_whole("log-every", options.log_every, 1, kMaxSteps);
  options.augment = flags.is_on("augment");
  options.freeze_bn = flags.is_on("freeze-bn");
  options.sync_bn = flags.is_on("sync-bn");
  // Either one on the command line overrides the other in a config file.
  options.resume =
      flags.on_command_line("resume") || (flags.is_on("resume") && !flags.on_command_line("overwrite"));
  options.overwrite = flags.is_on("overwrite") && !options.resume;
  if (options.resume) flags.forbid("overwrite", "to --resume");
  if (options.out.empty()) {
    if (options.resume) refuse("--resume needs --out, the folder of the run.");
    for (const char* name : {"overwrite", "save-every", "log-every"}) flags.forbid(name, "without --out");
  }
  read_checking(flags, options.context);
  options.kept = kept_flags(flags, options);
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments, const FlagValues& defaults) {
  const FlagGroups groups;
  Flags flags(arguments, groups.all);
  if (flags.has("help")) return {.action = Options::Action::kHelp};
  if (flags.has("version")) return {.action = Options::Action::kVersion};
  std::filesystem::path config;
  flags.read_path("config", config);
  if (!config.empty()) flags.add_defaults(read_config_file(config, groups.all));
  flags.add_defaults(defaults);

  Options options{.model = flags.has("model") ? find_model(flags["model"]) : kModels.front()};
  read_general(flags, options);
  if (flags.is_on("benchmark")) {
    flags.forbid(groups.files, "to --benchmark");
    flags.forbid(groups.training, "to --benchmark");
    read_benchmark(flags, options);
    return options;
  }
  flags.forbid(groups.benchmark, "without --benchmark");
  read_files(flags, options);
  if (flags.is_on("evaluate") || flags.has("predict")) {
    read_inference(flags, groups, options);
  } else {
    read_training(flags, options);
  }
  return options;
}

std::string usage() {
  std::string defaults;
  for (const Model& model : kModels) {
    defaults += text("  ", model.name, ": --epochs ", model.recipe.epochs, " --batch ", model.recipe.batch,
                     " --lr ", model.recipe.learning_rate, "\n");
  }
  return text("Usage: twinfuse-train [options]                       train a ResNet\n",
              "       twinfuse-train --out DIR --evaluate            test a saved one\n",
              "       twinfuse-train --out DIR --predict IMAGE...    classify images with it\n",
              "       twinfuse-train --benchmark [options]           time the training step\n",
              FlagGroups().all, "\nDefaults by model, with a tenth of the learning rate under --init:\n",
              defaults, "\nExit status: 0 for success, 1 for a mismatch or a failed run, 2 for bad input,\n",
              "and 3 for a run that a signal stopped, and that was saved.\n");
}

}  // namespace train
