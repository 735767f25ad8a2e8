#include "compat/plan_store.hpp"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/numeric.hpp"
#include "core/text.hpp"

namespace twinfuse::compat {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormat = 1;
constexpr std::uintmax_t kLargestFile = 1 << 20;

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

std::optional<Record> decode(const json& stored) {
  Record record{stored.at("backend"), stored.at("plan"), stored.at("microseconds"), stored.at("schedule")};
  for (const json& each : stored.at("rejected")) {
    const int verdict = each.at(3);
    if (verdict < 0 || verdict > static_cast<int>(Verdict::kBanned)) return std::nullopt;
    record.rejected.push_back(
        {each.at(0), each.at(1), each.at(2), static_cast<Verdict>(verdict), each.at(4), each.at(5)});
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
  } catch (const json::exception&) {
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
