// The input is the file of the key "key" in the environment "device". In it, FORMAT stands for today's
// format number, so that the seeds do not go out of date.
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <nlohmann/json.hpp>

#include "compat/select/plan_store.hpp"
#include "harness.hpp"

namespace twinfuse::test {
namespace {

using nlohmann::json;

// Below scratch().
std::string record_file(const compat::PlanStore& store) {
  expect(store.save("key", {}), "a record can be saved");
  std::filesystem::path last;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(store.directory()))
    last = entry.path();
  return last.lexically_relative(scratch() / "");
}

bool is_time(double microseconds) { return microseconds >= 0 && std::isfinite(microseconds); }

void expect_holds(const json& stored, const compat::Record& record) {
  expect(stored.at("format") == compat::PlanStore::kFormat && stored.at("environment") == "device" &&
             stored.at("key") == "key",
         "a record is for this format, environment and key");
  const json& fields = stored.at("record");
  expect(fields.at("backend") == record.backend && fields.at("plan") == record.plan &&
             fields.at("microseconds") == record.microseconds &&
             fields.at("schedule") == json(record.schedule) &&
             fields.at("rejected").size() == record.rejected.size(),
         "a record has the file's values");
  expect(is_time(record.microseconds), "the winner's time is one");
  for (std::size_t i = 0; i < record.rejected.size(); ++i) {
    const CandidateReport& each = record.rejected[i];
    const json row{each.op, each.backend, each.plan, each.verdict, each.reason, each.microseconds};
    expect(fields.at("rejected").at(i) == row, "a candidate has the file's values");
    expect(each.verdict >= Verdict::kChosen && each.verdict <= Verdict::kBanned && is_time(each.microseconds),
           "a candidate has a verdict and a time");
  }
}

}  // namespace

void fuzz(const std::string& input) {
  const std::string file =
      boost::replace_all_copy(input, "FORMAT", std::to_string(compat::PlanStore::kFormat));
  static const compat::PlanStore kStore(scratch() / "cache", "device");
  static const std::string kFile = record_file(kStore);
  scratch().write(kFile, file);
  const std::optional<compat::Record> record = kStore.load("key");
  if (!record) return;
  const json stored = json::parse(file);
  expect_holds(stored, *record);
  expect(kStore.save("key", *record), "a record can be saved");
  const std::optional<compat::Record> again = kStore.load("key");
  expect(again.has_value(), "a saved record is found");
  expect_holds(stored, *again);
}

}  // namespace twinfuse::test
