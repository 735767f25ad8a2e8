// Spec text and JSON reports against what release 0.1 gave for them.
#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "twinfuse/twinfuse.hpp"

namespace twinfuse::test {
namespace {

using Json = nlohmann::json;

std::vector<Json> recorded(const std::string& name) {
  std::ifstream file(TWINFUSE_RELEASED "/" + name);
  std::vector<Json> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(Json::parse(line));
  EXPECT_FALSE(lines.empty()) << name << " is missing or empty.";
  return lines;
}

Json names_and_shapes(const Layer& layer) {
  Json all = Json::array();
  for (const ParameterInfo& info : layer.parameters()) all.push_back({info.name, info.shape});
  return all;
}

TEST(ReleasedSpecs, GiveTheSameLayers) {
  const Context context({.backend = BackendChoice::kReference, .tune = false, .cache_directory = ""});
  for (const Json& released : recorded("specs.jsonl")) {
    // Stored files hold the printed form, so it is read too.
    for (const char* form : {"text", "printed"}) {
      SCOPED_TRACE(released.at(form).dump());
      EXPECT_NO_THROW({
        const Spec spec = parse_spec(released.at(form).get<std::string>());
        EXPECT_EQ(to_string(spec), released.at("printed").get<std::string>());
        EXPECT_EQ(names_and_shapes(spec.layer).dump(), released.at("parameters").dump());
        EXPECT_EQ(context.plan(spec.layer, spec.input).output_shape(), released.at("output").get<Shape>());
      });
    }
  }
}

// These two are the inputs of reports.jsonl, so their values must not change.
PlanReport plan_report() {
  const auto candidate = [](Verdict verdict) {
    return CandidateReport{.op = "part",
                           .backend = "graph",
                           .plan = "engine 1",
                           .verdict = verdict,
                           .reason = "why",
                           .microseconds = 1.5};
  };
  return {.spec = "bias n=1 c=1 h=1 w=1",
          .backend = "auto",
          .device = "a GPU",
          .schedules = {{.layer = "block", .schedule = "plain", .rejected = {candidate(Verdict::kRefused)}}},
          .ops = {{.layer = "conv1",
                   .op = "whole",
                   .backward = true,
                   .runs = {candidate(Verdict::kChosen)},
                   .rejected = {candidate(Verdict::kSlower), candidate(Verdict::kWrong),
                                candidate(Verdict::kBanned)}}}};
}

CheckSummary check_summary() {
  return {.comparisons = 9,
          .mismatches = 1,
          .skipped = 2,
          .range_warnings = 3,
          .pairs = {{.backend = "legacy",
                     .other_backend = "graph",
                     .comparisons = 8,
                     .convolutions = 4,
                     .worst = 0.75}},
          .first_mismatches = {{.layer = "conv1",
                                .op = "whole",
                                .tensor = "y",
                                .index = {5, 6},
                                .backend = "legacy",
                                .plan = "engine 1",
                                .value = 1.5,
                                .other_backend = "graph",
                                .other_value = 2.5,
                                .tolerance = 0.125,
                                .relative_error = 0.25,
                                .culprit = "both",
                                .replay_file = "conv1.safetensors"}}};
}

// New keys may be added.
TEST(ReleasedReports, KeepTheirJsonKeysAndValues) {
  const Json today = Json{{"PlanReport", Json::parse(to_json(plan_report()))},
                          {"CheckSummary", Json::parse(to_json(check_summary()))}}
                         .flatten();
  for (const Json& report : recorded("reports.jsonl")) {
    const Json released = report.flatten();
    for (const auto& entry : released.items()) {
      EXPECT_EQ(today.value(entry.key(), Json()).dump(), entry.value().dump()) << entry.key();
    }
  }
}

}  // namespace
}  // namespace twinfuse::test
