#include "train_demo/command.hpp"

#include <iostream>

#include "train_demo/errors.hpp"

namespace train {

Device Command::open_device(const Options& options) const {
  twinfuse::ContextOptions context = options.context;
  context.log = [&out = console](twinfuse::LogLevel level, const std::string& message) {
    if (level == twinfuse::LogLevel::kWarning) return out.warn(text("Warning: ", message));
    out.say(message);
  };
  Device device(context, ranks.place().local_rank);
  console.say(text("Device: ", device.context.device_description()));
  require_same_on_all(ranks, "their device", device.context.on_gpu() ? "a GPU" : "the CPU");
  return device;
}

void Command::print(const std::string& result) const {
  if (ranks.is_first() && !(std::cout << result << std::flush))
    fail("The result could not be written to standard output.");
}

void Command::print_json(const Device& device, const Options& options, const Json& results) const {
  Json json{{"backend", to_string(device.context.backend())},
            {"device", device.context.device_description()},
            {"model", options.model.name},
            {"dtype", to_string(options.dtype_on(device.context))},
            {"batch", options.recipe.batch}};
  json.update(results);
  print(json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
}

void complain(Console& console, std::string_view message) { console.warn(text("twinfuse-train: ", message)); }

Json score_json(const std::optional<Score>& score) {
  return {{"test_accuracy", score ? Json(score->accuracy()) : Json()},
          {"test_top5_accuracy", score ? Json(score->top_accuracy()) : Json()},
          {"test_loss", score ? Json(score->loss()) : Json()}};
}

void say_skipped(Console& console, std::int64_t images) {
  if (images > 0) console.say(text("Unreadable images that were skipped: ", images, "."));
}

}  // namespace train
