#include "compat/select/plan_store.hpp"

#include <cstdlib>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse::compat {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::uintmax_t kLargestFile = 1 << 20;  // docs/limits.md states it.

fs::path default_directory() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value == nullptr ? "" : value);
  };
  if (std::getenv("TWINFUSE_CACHE_DIR") != nullptr) return variable("TWINFUSE_CACHE_DIR");
  if (!variable("XDG_CACHE_HOME").empty()) return variable("XDG_CACHE_HOME") / "twinfuse";
  return variable("HOME").empty() ? fs::path() : variable("HOME") / ".cache" / "twinfuse";
}

std::string hash(const std::string& text) {
  std::uint64_t value = 0;
  for (const char letter : text) value = core::mix(value + static_cast<unsigned char>(letter));
  return core::text(std::hex, value);
}

json encode(const Record& record) {
  json rejected = json::array();
  for (const CandidateReport& each : record.rejected) {
    rejected.push_back({each.op, each.backend, each.plan, each.verdict, each.reason, each.microseconds});
  }
  return {{"backend", record.backend},
          {"plan", record.plan},
          {"microseconds", record.microseconds},
          {"schedule", record.schedule},
          {"rejected", rejected}};
}

// The JSON library would convert any number to any type, in range or not.
template <class T>
T number(const json& value, T largest = std::numeric_limits<T>::max()) {
  const bool typed = std::is_integral_v<T> ? value.is_number_integer() : value.is_number();
  core::require(typed && value.get<double>() >= 0 && value.get<double>() <= largest, "A number is wrong.");
  return value.get<T>();
}

const json::array_t& list(const json& value) { return value.get_ref<const json::array_t&>(); }

// Throws if a value is missing, or not of its type and range.
Record decode(const json& stored) {
  Record record{stored.at("backend"), stored.at("plan"), number<double>(stored.at("microseconds"))};
  for (const json& each : list(stored.at("schedule"))) record.schedule.push_back(number<int>(each));
  for (const json& each : list(stored.at("rejected"))) {
    core::require(list(each).size() == 6, "A candidate is wrong.");
    const auto verdict = static_cast<Verdict>(number(each[3], static_cast<int>(Verdict::kBanned)));
    record.rejected.push_back({each[0], each[1], each[2], verdict, each[4], number<double>(each[5])});
  }
  return record;
}

}  // namespace

PlanStore::PlanStore(const std::optional<std::string>& directory, std::string environment)
    : directory_(directory ? fs::path(*directory) : default_directory()),
      environment_(std::move(environment)) {}

fs::path PlanStore::file(const std::string& key) const {
  return directory_ / hash(environment_) / (hash(key) + ".json");
}

std::optional<Record> PlanStore::load(const std::string& key) const {
  std::error_code error;
  if (directory_.empty() || fs::file_size(file(key), error) > kLargestFile) return std::nullopt;
  try {
    const json stored = json::parse(std::ifstream(file(key)));
    if (stored.at("format") != kFormat || stored.at("environment") != environment_ ||
        stored.at("key") != key) {
      return std::nullopt;
    }
    return decode(stored.at("record"));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool PlanStore::save(const std::string& key, const Record& record) const {
  if (directory_.empty()) return true;
  const json stored{
      {"format", kFormat}, {"environment", environment_}, {"key", key}, {"record", encode(record)}};
  const fs::path target = file(key);
  const fs::path draft = core::text(target.string(), ".", std::hex, std::random_device()());
  std::error_code error;
  fs::create_directories(target.parent_path(), error);
  std::ofstream out(draft);
  out << stored.dump(-1, ' ', false, json::error_handler_t::replace);
  out.close();
  if (out) fs::rename(draft, target, error);
  if (out && !error) return true;
  fs::remove(draft, error);
  return false;
}

}  // namespace twinfuse::compat
