#include "train_demo/saving/metrics.hpp"

#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <system_error>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

using Json = nlohmann::ordered_json;

// What the chart shows of a line, or nothing if it is not one of ours.
std::optional<Metrics> parse_line(const std::string& line) {
  const Json json = Json::parse(line, nullptr, false);
  if (!json.is_object() || !json.contains("step") || !json["step"].is_number_integer()) return std::nullopt;
  const auto number = [&](const char* key) -> std::optional<double> {
    if (!json.contains(key)) return std::nullopt;
    return json[key].is_number() ? json[key].get<double>() : INFINITY;
  };
  return Metrics{.step = json["step"].get<std::int64_t>(),
                 .loss = number("loss").value_or(NAN),
                 .test_accuracy = number("test_accuracy"),
                 .distance = number("distance")};
}

}  // namespace

MetricsLog::MetricsLog(const std::filesystem::path& path, std::int64_t step) : path_(path) {
  std::ifstream earlier(path, std::ios::binary);
  std::uintmax_t kept_bytes = 0;
  // A last line with no end was cut short.
  for (std::string line; std::getline(earlier, line) && !earlier.eof(); kept_bytes += line.size() + 1) {
    const std::optional<Metrics> metrics = parse_line(line);
    if (metrics && metrics->step > step) break;
    if (metrics) all_.push_back(*metrics);
  }
  if (std::filesystem::is_regular_file(path)) std::filesystem::resize_file(path, kept_bytes);
  file_.open(path, std::ios::app);
}

void MetricsLog::add(const Metrics& metrics) {
  all_.push_back(metrics);
  Json json{{"step", metrics.step},
            {"epoch", metrics.epoch},
            {"loss", metrics.loss},
            {"learning_rate", metrics.learning_rate},
            {"loss_scale", metrics.loss_scale},
            {"images_per_second", metrics.images_per_second}};
  if (metrics.test_accuracy) json["test_accuracy"] = *metrics.test_accuracy;
  if (metrics.test_top5_accuracy) json["test_top5_accuracy"] = *metrics.test_top5_accuracy;
  if (metrics.test_loss) json["test_loss"] = *metrics.test_loss;
  if (metrics.distance) json["distance"] = *metrics.distance;
  if (!(file_ << json.dump() + '\n' << std::flush))
    fail("Cannot write ", in_quotes(path_), ": ", std::generic_category().message(errno), ".");
}

}  // namespace train
