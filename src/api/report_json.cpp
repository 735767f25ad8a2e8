// Reports as JSON.

#include "api/json.hpp"
#include "twinfuse/report.hpp"

namespace twinfuse {

// nlohmann/json finds these by the namespace of their argument.
void to_json(nlohmann::json& out, const CandidateReport& each) {
  out = {{"op", each.op},         {"backend", each.backend},
         {"plan", each.plan},     {"verdict", to_string(each.verdict)},
         {"reason", each.reason}, {"microseconds", each.microseconds}};
}

void to_json(nlohmann::json& out, const OpReport& op) {
  out = {{"layer", op.layer},
         {"op", op.op},
         {"backward", op.backward},
         {"runs", op.runs},
         {"rejected", op.rejected}};
}

void to_json(nlohmann::json& out, const ScheduleReport& each) {
  out = {{"layer", each.layer}, {"schedule", each.schedule}, {"rejected", each.rejected}};
}

void to_json(nlohmann::json& out, const Mismatch& each) {
  out = {{"layer", each.layer},
         {"op", each.op},
         {"tensor", each.tensor},
         {"index", each.index},
         {"backend", each.backend},
         {"plan", each.plan},
         {"value", each.value},
         {"other_backend", each.other_backend},
         {"other_value", each.other_value},
         {"tolerance", each.tolerance},
         {"relative_error", each.relative_error},
         {"culprit", each.culprit},
         {"replay_file", each.replay_file}};
}

void to_json(nlohmann::json& out, const PairCount& pair) {
  out = {{"backend", pair.backend},
         {"other_backend", pair.other_backend},
         {"comparisons", pair.comparisons},
         {"convolutions", pair.convolutions},
         {"worst", pair.worst}};
}

namespace {

std::string line(const nlohmann::json& object) { return json_line(object); }

}  // namespace

std::string to_json(const PlanReport& report) {
  return line({{"spec", report.spec},
               {"backend", report.backend},
               {"device", report.device},
               {"schedules", report.schedules},
               {"ops", report.ops}});
}

std::string to_json(const CheckSummary& summary) {
  return line({{"comparisons", summary.comparisons},
               {"mismatches", summary.mismatches},
               {"skipped", summary.skipped},
               {"range_warnings", summary.range_warnings},
               {"regions", summary.regions},
               {"worst_region", summary.worst_region},
               {"out_of_range", summary.out_of_range},
               {"pairs", summary.pairs},
               {"first_mismatches", summary.first_mismatches}});
}

}  // namespace twinfuse
