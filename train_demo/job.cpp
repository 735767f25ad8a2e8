#include "train_demo/job.hpp"

#include <sched.h>

#include <algorithm>
#include <thread>

#include "train_demo/data/fingerprint.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/saving/shrink_filters.hpp"

namespace train {
namespace {

RunFolder::Claim claim_of(const Options& options) {
  if (options.resume) return RunFolder::Claim::kResume;
  return options.overwrite ? RunFolder::Claim::kOverwrite : RunFolder::Claim::kNew;
}

// With the channels of the saved model, if any. Only our own files know their image size.
Dataset open_data(const Options& options, const SavedModel* saved = nullptr) {
  DataOptions data{.folder = options.data, .image_size = options.image_size, .seed = options.seed};
  if (saved != nullptr) data.channels = saved->architecture.image.channels;
  if (saved != nullptr && saved->progress && options.image_size == 0)
    data.model_shape = saved->architecture.image;
  return open_dataset(data);
}

void refuse_to_replace(const std::filesystem::path& weights, const std::filesystem::path& out) {
  for (const char* name : {kCheckpointName, kModelName}) {
    if (std::error_code absent; !out.empty() && std::filesystem::equivalent(weights, out / name, absent))
      refuse("The run would replace ", in_quotes(weights), ", which it starts from; give another --out.");
  }
}

void start_afresh(TrainingJob& job) {
  if (job.options.freeze_bn) refuse("--freeze-bn needs --init, whose running statistics it keeps.");
  job.data = open_data(job.options);
  job.architecture = {job.options.model, usual_stem(job.data.shape), job.data.shape, job.data.normalization,
                      job.data.classes};
}

void start_from_weights(TrainingJob& job, const std::vector<std::string>& arguments, Console& console) {
  const std::filesystem::path weights = model_file(job.options.init);
  refuse_to_replace(weights, job.options.out);
  SavedModel saved = read_saved_model(weights);
  if (const std::string name = first_non_finite(saved.tensors); !name.empty())
    refuse(in_quotes(weights), " has a NaN or an infinity in ", name, ", so it cannot be trained.");
  if (!saved.unused.empty())
    console.say(text("Not used, as they are not part of the ResNet: ", listed(saved.unused), "."));
  job.options = options_for(saved, arguments);
  job.data = open_data(job.options, &saved);
  job.architecture = saved.architecture;
  job.architecture.image = job.data.shape;
  job.architecture.classes = job.data.classes;
  job.data.normalization = job.architecture.normalization;
  job.tensors = std::move(saved.tensors);
  remove_momentum(job.tensors);
  const bool same_classes = saved.progress && saved.architecture.classes == job.data.classes;
  if (!same_classes)
    std::erase_if(job.tensors, [](const auto& entry) { return entry.first.starts_with("fc."); });
  console.say(
      text("Starting from ", in_quotes(weights), same_classes ? ", with its head." : ", with a new head."));
  if (saved.progress || job.options.freeze_bn) return;
  if (const std::int64_t shortened = shrink_filters(job.tensors); shortened > 0)
    console.say(text(shortened, " long filters are scaled down, which their batch norms make up for."));
}

void resume(TrainingJob& job, const std::filesystem::path& checkpoint,
            const std::vector<std::string>& arguments, int ranks, Console& console) {
  SavedModel saved = read_saved_model(checkpoint);
  const std::string name = in_quotes(checkpoint);
  if (const std::string tensor = first_non_finite(saved.tensors); !tensor.empty()) {
    refuse(name, " was saved after training had diverged: ", tensor,
           " is not finite. Start a new run, with --init if you have an earlier model.");
  }
  if (!saved.progress || !saved.has_momentum())
    refuse(name, " holds weights but no run. To train them further, give it to --init, with another --out.");
  const Progress& progress = *saved.progress;
  FlagValues flags = progress.flags;
  flags["batch"] = text(std::max<std::int64_t>(1, progress.images_per_step / ranks));
  job.options = options_for(saved, arguments, flags);

  const Options& options = job.options;
  if (const std::int64_t images = std::int64_t{options.recipe.batch} * ranks;
      images != progress.images_per_step) {
    refuse("The run in ", name, " takes ", progress.images_per_step, " images a step, but ", ranks,
           ranks == 1 ? " rank" : " ranks", " at --batch ", options.recipe.batch, " would take ", images,
           ".");
  }
  for (const auto& [flag, value] : options.kept) {
    const std::string before = flags.contains(flag) ? flags[flag] : "its default";
    if (before == value) continue;
    if (flag == "seed")
      refuse("The run in ", name, " has --seed ", printable(before), ", which fixes its order of images.");
    console.say(text("--", flag, " changes from ", printable(before), " to ", printable(value), "."));
  }
  job.data = open_data(options, &saved);
  const ImageShape& image = saved.architecture.image;
  if (job.data.fingerprint != progress.data_fingerprint || job.data.shape.height != image.height ||
      job.data.shape.width != image.width || job.data.classes.size() != saved.architecture.classes.size()) {
    refuse("The data in ", in_quotes(options.data), ", or its image size, is not what the run in ", name,
           " was trained on. To go on with other data, give that file to --init, with another --out.");
  }
  const std::int64_t steps = options.recipe.epochs * (count_of(job.data.training) / progress.images_per_step);
  if (steps < progress.state.step) {
    refuse("--epochs ", options.recipe.epochs, " ends at step ", steps, ", but the run in ", name,
           " has done ", progress.state.step, ". The flag counts the whole run's epochs.");
  }
  job.architecture = saved.architecture;
  job.data.normalization = job.architecture.normalization;
  job.tensors = std::move(saved.tensors);
  job.resumed = progress.state;
  console.say(text("Resuming ", name, " after step ", progress.state.step,
                   options.init.empty() ? "." : ", so --init is not used."));
}

// Ranks that differ in any of this would wait for each other forever, or drift apart unnoticed.
void require_same_job(const TrainingJob& job, Ranks& ranks) {
  const Options& options = job.options;
  Fingerprint weights(job.data.shape);
  for (const auto& [name, tensor] : job.tensors) weights.add_all(tensor.bytes);
  require_same_on_all(ranks, "their data's fingerprint", text(std::hex, job.data.fingerprint));
  require_same_on_all(
      ranks, "the checkpoint or weights that they see",
      text("step ", job.resumed.value_or(StepState()).step, " with fingerprint ", std::hex, weights.value()));
  std::string flags =
      text("--batch=", options.recipe.batch, " --max-steps=", options.max_steps,
           " --check-every=", options.context.check_every, options.out.empty() ? "" : " --out");
  for (const auto& [flag, value] : options.kept) {
    if (!is_local_path(flag) && flag != "backend" && flag != "check-every")
      flags += text(" --", flag, "=", value);
  }
  require_same_on_all(ranks, "their flags", flags);
}

}  // namespace

TrainingJob prepare_training(const std::vector<std::string>& arguments, Ranks& ranks, Console& console) {
  TrainingJob job{.options = parse_options(arguments)};
  const std::filesystem::path out = job.options.out, checkpoint = out / kCheckpointName;
  const int rank_count = ranks.place().ranks;
  if (!out.empty() && ranks.is_first()) job.folder = std::make_unique<RunFolder>(out, claim_of(job.options));

  if (job.options.resume && std::filesystem::exists(checkpoint)) {
    resume(job, checkpoint, arguments, rank_count, console);
  } else {
    if (job.options.resume)
      console.say(text(in_quotes(out), " has no checkpoint yet, so the run starts at step 0."));
    if (job.options.init.empty()) {
      start_afresh(job);
    } else {
      start_from_weights(job, arguments, console);
    }
  }
  say_warnings(job.data, console);
  const std::int64_t images = count_of(job.data.training);
  if (std::int64_t{job.options.recipe.batch} * rank_count > images) {
    refuse("A batch of ", job.options.recipe.batch,
           rank_count > 1 ? text(" on each of ", rank_count, " ranks") : "", " is more than the ", images,
           " training images in ", in_quotes(job.options.data), "; give a smaller --batch.");
  }
  // Only now are the epochs known that a checkpoint or the model of --init gives.
  if (job.options.warm_up >= 1)
    refuse("--warmup-epochs must be less than the run's ", job.options.recipe.epochs, " --epochs.");
  if (rank_count > 1) require_same_job(job, ranks);
  return job;
}

void say_warnings(const Dataset& data, Console& console) {
  for (const std::string& warning : data.warnings) console.say(text("Warning: ", warning));
}

Options options_for(const SavedModel& saved, const std::vector<std::string>& arguments, FlagValues defaults) {
  const std::string_view model = saved.architecture.model.name;
  defaults["model"] = model;
  Options options = parse_options(arguments, defaults);
  if (options.model.name != model)
    refuse("The saved model is a ", model, ", but --model is ", options.model.name, ".");
  return options;
}

BatchOptions batch_options(const Options& options, const Place& place) {
  int share = static_cast<int>(std::thread::hardware_concurrency()) / place.local_ranks;
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0)
    share = std::min(share, CPU_COUNT(&allowed));
  return {.batch = options.recipe.batch,
          .workers = options.workers > 0 ? options.workers : std::max(share, 1),
          .augment = options.augment,
          .seed = options.seed};
}

}  // namespace train
