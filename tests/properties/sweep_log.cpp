#include "properties/sweep_log.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "properties/random_spec.hpp"

namespace twinfuse::test {
namespace {

using Json = nlohmann::ordered_json;

bool starts_like_an_entry(std::string_view line) {
  constexpr std::string_view kStart = R"({"seed":)";
  return line.starts_with(kStart) || kStart.starts_with(line);
}

}  // namespace

SweepLog::SweepLog(std::string path) : path_(std::move(path)) {
  if (std::filesystem::is_regular_file(path_)) read();
  file_.open(path_, std::ios::app);
  core::require(file_.is_open(), "The log '", path_,
                "' cannot be written. Name a file in a folder that exists.");
}

void SweepLog::read() {
  std::ifstream in(path_);
  std::uintmax_t whole_bytes = 0;
  std::string line;
  for (int number = 1; std::getline(in, line); ++number) {
    if (in.eof() && starts_like_an_entry(line)) return std::filesystem::resize_file(path_, whole_bytes);
    core::require(!in.eof() && remember(line), "Line ", number, " of '", path_,
                  "' is not from a sweep. Remove that line, or name another log.");
    whole_bytes += line.size() + 1;
  }
}

bool SweepLog::remember(const std::string& line) {
  try {
    const Json entry = Json::parse(line);
    const Task task{entry.at("seed").get<std::uint64_t>(),
                    parse_backend(entry.at("backend").get<std::string>())};
    const auto name = std::ranges::find(kOutcomeNames, entry.at("outcome").get<std::string>());
    if (name == kOutcomeNames.end()) return false;
    if (entry.at("spec").get<std::string>() == random_spec(task.seed)) {
      results_[task] = {static_cast<Outcome>(name - kOutcomeNames.begin()), entry.value("detail", "")};
    }
    return true;
  } catch (const Json::exception&) {
    return false;
  } catch (const Error&) {
    return false;
  }
}

const Result* SweepLog::find(const Task& task) const {
  const auto found = results_.find(task);
  return found == results_.end() ? nullptr : &found->second;
}

void SweepLog::append(const Task& task, const Result& result) {
  Json entry{{"seed", task.seed},
             {"backend", to_string(task.backend)},
             {"outcome", name_of(result.outcome)},
             {"spec", random_spec(task.seed)}};
  if (!result.detail.empty()) entry["detail"] = result.detail;
  file_ << entry.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n" << std::flush;
  if (!file_) core::fail(ErrorCode::kIo, "The log '", path_, "' could not be written. Is its disk full?");
  results_[task] = result;
}

}  // namespace twinfuse::test
