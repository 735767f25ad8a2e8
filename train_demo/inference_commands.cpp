// --evaluate and --predict.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "train_demo/classifier.hpp"
#include "train_demo/command.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/job.hpp"
#include "train_demo/scratch.hpp"

namespace train {
namespace {

constexpr std::size_t kClassesShown = 3;

struct Opened {
  SavedModel saved;
  Options options;
};

Opened open_model(const Command& command) {
  const std::filesystem::path path = model_file(parse_options(command.arguments).init);
  SavedModel saved = read_saved_model(path);
  if (!saved.unused.empty()) {
    refuse(in_quotes(path), " has more than a ResNet with torchvision's head: ", listed(saved.unused),
           ". Remove any that do not change its outputs, or train a new head with --init.");
  }
  if (saved.architecture.classes.empty())
    refuse(in_quotes(path), " has no fc.weight, so it cannot classify.");
  remove_momentum(saved.tensors);
  FlagValues kept = saved.progress ? saved.progress->flags : FlagValues();
  std::erase_if(kept, [](const auto& flag) { return flag.first != "data" && flag.first != "seed"; });
  Options options = options_for(saved, command.arguments, kept);
  options.seed = parse_options({}, kept).seed;  // It finds the run's own test split again.
  ImageShape& image = saved.architecture.image;
  if (options.image_size > 0) image.height = image.width = options.image_size;
  if (const std::string name = first_non_finite(saved.tensors); !name.empty())
    fail("The model's ", name, " is not finite, so its outputs would mean nothing.");
  return {std::move(saved), std::move(options)};
}

// A saved model on a device.
class LoadedModel {
 public:
  LoadedModel(const Device& device, SavedModel& saved, const Options& options, Console& console)
      : network_(saved.architecture.network()),
        parameters_(device, network_, options.dtype_on(device.context), {.given = std::move(saved.tensors)}),
        classifier_(device, network_,
                    {options.recipe.batch, saved.architecture.image.height, saved.architecture.image.width,
                     options.dtype_on(device.context)},
                    saved.architecture.normalization, parameters_.values()),
        scratch_(device.allocate<std::byte>(scratch_bytes(classifier_.plan()))) {
    if (options.explain) console.say(text(classifier_.plan().report()));
  }

  std::vector<float> logits(const Images& images) const { return classifier_.logits(images, scratch_); }

 private:
  twinfuse::Layer network_;
  Parameters parameters_;
  Classifier classifier_;
  twinfuse::Buffer scratch_;
};

// For each of the data's classes, the model's output. Our own models go by name, and others' by position.
std::vector<std::size_t> match_classes(const SavedModel& saved, const Dataset& data) {
  const std::vector<std::string>& known = saved.architecture.classes;
  if (!saved.progress) {
    if (known.size() != data.classes.size())
      refuse("The model has ", known.size(), " classes, but the data has ", data.classes.size(), ".");
    return {};
  }
  std::map<std::string_view, std::size_t> positions;
  for (std::size_t i = 0; i < known.size(); ++i) positions.emplace(known[i], i);
  std::vector<std::size_t> outputs;
  for (const std::string& name : data.classes) {
    if (!positions.contains(name))
      refuse("The data has the class '", name, "', but the model knows only ", listed(known), ".");
    outputs.push_back(positions[name]);
  }
  return outputs;
}

// Whether the model was trained on this data's training split. Refuses the run's folder if its split is lost.
bool is_trained_on(const SavedModel& saved, const Dataset& data, const std::filesystem::path& folder) {
  if (!saved.progress) return false;
  if (saved.progress->data_fingerprint == data.fingerprint) return true;
  const auto own = saved.progress->flags.find("data");
  if (std::error_code absent;
      own != saved.progress->flags.end() && std::filesystem::equivalent(own->second, folder, absent)) {
    refuse("The images in ", in_quotes(folder),
           " have changed since the run, so those that it held out cannot be ",
           "told from those that it learnt. Give --data a folder of other images.");
  }
  return false;
}

Json prediction(std::span<const float> logits, const std::vector<std::string>& classes) {
  const std::size_t best = predicted_class(logits);
  if (best == logits.size() || std::isinf(logits[best]))
    return {{"error", "The model's outputs are not finite; try --dtype f32."}};
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - logits[best]);
  std::vector<std::size_t> labels(logits.size());
  std::iota(labels.begin(), labels.end(), 0);
  std::ranges::stable_sort(labels, std::greater(), [&](std::size_t label) { return logits[label]; });
  labels.resize(std::min(labels.size(), kClassesShown));
  Json top;
  for (const std::size_t label : labels) {
    top.push_back({{"class", classes[label]},
                   {"label", label},
                   {"probability", std::exp(logits[label] - logits[best]) / sum}});
  }
  return {{"top", top}, {"logits", std::vector(logits.begin(), logits.end())}};
}

std::string prediction_line(const Json& entry) {
  std::string classes;
  for (const Json& each : entry["top"]) {
    classes += text(classes.empty() ? "" : ", ", printable(each["class"].get<std::string>()), " ",
                    fixed(100 * each["probability"].get<double>(), 1), "%");
  }
  return text(printable(entry["image"].get<std::string>()), ": ", classes, "\n");
}

}  // namespace

ExitStatus evaluate_command(const Command& command) {
  auto [saved, options] = open_model(command);
  ImageShape& image = saved.architecture.image;
  const Dataset data = open_dataset(
      {.folder = options.data, .channels = image.channels, .seed = options.seed, .model_shape = image});
  say_warnings(data, command.console);
  image = data.shape;
  const std::vector<std::size_t> outputs = match_classes(saved, data);
  // Only the run's own data needs its split: any other set without one is all there to be tested.
  std::vector<const Split*> splits{&data.test};
  if (data.held_out && !is_trained_on(saved, data, options.data)) splits.push_back(&data.training);
  command.console.say(splits.size() > 1 ? text("Testing all images in ", in_quotes(options.data),
                                               ", whether or not the model has learnt some.")
                                        : text("Data: ", data.description, "."));
  require_same_on_all(command.ranks, "their data's fingerprint", text(std::hex, data.fingerprint));

  options.recipe.batch =
      static_cast<int>(std::min<std::int64_t>(options.recipe.batch, count_of(*splits.back())));
  const Device device = command.open_device(options);
  const LoadedModel model(device, saved, options, command.console);
  SkippedImages skipped(command.console);
  Score score;
  for (const Split* split : splits) {
    score += score_split(
        *split, data.shape, batch_options(options, command.ranks.place()), command.ranks, skipped,
        [&](const Images& images) { return model.logits(images); }, outputs);
  }
  if (score.non_finite > 0)
    fail("The model's outputs are not finite for ", score.non_finite, " of ", score.images,
         " images; try --dtype f32.");
  const std::int64_t skipped_images = skipped.count(command.ranks);
  say_skipped(command.console, skipped_images);
  if (options.json) {
    Json json = score_json(score);
    json.update({{"images", score.images}, {"skipped_images", skipped_images}});
    command.print_json(device, options, json);
  } else {
    command.print(text("Test accuracy ", score.describe(saved.architecture.classes.size()), " on ",
                       score.images, " images.\n"));
  }
  return kSuccess;
}

ExitStatus predict_command(const Command& command) {
  auto [saved, options] = open_model(command);
  const std::vector<std::filesystem::path>& paths = options.images;
  const std::vector<std::string>& classes = saved.architecture.classes;
  const std::size_t batch = std::min<std::size_t>(options.recipe.batch, paths.size());
  options.recipe.batch = static_cast<int>(batch);
  const Device device = command.open_device(options);
  const LoadedModel model(device, saved, options, command.console);

  ExitStatus status = kSuccess;
  Json predictions = Json::array();
  for (std::size_t first = 0; first < paths.size(); first += batch) {
    Images images{.shape = saved.architecture.image};
    std::vector<std::size_t> readable;
    for (std::size_t i = first; i < std::min(first + batch, paths.size()); ++i) {
      predictions.push_back({{"image", paths[i].string()}});
      try {
        const Images one = read_image(paths[i], images.shape);
        images.pixels.insert(images.pixels.end(), one.pixels.begin(), one.pixels.end());
        images.labels.push_back(kNoLabel);
        readable.push_back(i);
      } catch (const twinfuse::Error& error) {
        predictions[i]["error"] = error.what();
        status = kBadInput;
      }
    }
    const std::vector<float> logits = readable.empty() ? std::vector<float>() : model.logits(images);
    for (std::size_t row = 0; row < readable.size(); ++row) {
      predictions[readable[row]].update(
          prediction(std::span(logits).subspan(row * classes.size(), classes.size()), classes));
    }
  }
  for (const Json& entry : predictions) {
    if (entry.contains("error")) {
      complain(command.console, entry["error"].get<std::string>());
      status = std::max(status, kFailure);
    } else if (!options.json) {
      command.print(prediction_line(entry));
    }
  }
  if (options.json) command.print_json(device, options, {{"predictions", predictions}});
  return status;
}

}  // namespace train
