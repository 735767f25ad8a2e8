// Reports as text.
#include "twinfuse/report.hpp"

#include <array>
#include <iomanip>
#include <set>

#include "base/text.hpp"
#include "ops/op_name.hpp"
#include "twinfuse/context.hpp"

namespace twinfuse {
namespace {

using core::text;

constexpr std::array<std::string_view, 4> kBackendNames{"auto", "legacy", "graph", "reference"};

std::string time_text(double microseconds) {
  return microseconds > 0 ? text(", ", std::fixed, std::setprecision(1), microseconds, " us") : "";
}

void print(std::ostream& out, const CandidateReport& candidate, const std::string& within) {
  const std::string verdict(candidate.verdict == Verdict::kChosen ? "runs" : to_string(candidate.verdict));
  out << "    " << verdict << std::string(9 - verdict.size(), ' ')
      << (candidate.op == within ? "" : core::short_name(candidate.op) + " on ") << candidate.backend
      << (candidate.backend.empty() || candidate.plan.empty() ? "" : ": ") << candidate.plan
      << time_text(candidate.microseconds) << (candidate.reason.empty() ? "" : " -- ") << candidate.reason
      << '\n';
}

// Of the slower plans, only each backend's fastest is shown.
void print_rejected(std::ostream& out, const std::vector<CandidateReport>& rejected,
                    const std::string& within) {
  std::set<std::string> shown;
  for (const CandidateReport& each : rejected) {
    const std::string plan = each.verdict == Verdict::kBanned ? each.plan : "";
    if (shown.insert(text(each.op, each.backend, plan, to_string(each.verdict), each.reason)).second)
      print(out, each, within);
  }
}

}  // namespace

std::string_view to_string(BackendChoice backend) {
  return kBackendNames.at(static_cast<std::size_t>(backend));
}

BackendChoice parse_backend(std::string_view text) {
  for (std::size_t i = 0; i < kBackendNames.size(); ++i) {
    if (text == kBackendNames[i]) return static_cast<BackendChoice>(i);
  }
  core::fail(ErrorCode::kInvalidArgument, "The backend '", text,
             "' is unknown; use auto, legacy, graph or reference.");
}

std::string_view to_string(Verdict verdict) {
  static constexpr std::array<std::string_view, 5> kNames{"chosen", "slower", "refused", "wrong", "banned"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

std::ostream& operator<<(std::ostream& out, const PlanReport& report) {
  out << report.spec << "\nbackend " << report.backend << " on " << report.device << '\n';
  if (!report.schedules.empty()) out << "\nschedule\n";
  for (const ScheduleReport& each : report.schedules) {
    out << "  " << each.layer << (each.layer.empty() ? "" : ": ") << each.schedule << '\n';
    print_rejected(out, each.rejected, "");
  }
  for (const bool backward : {false, true}) {
    std::ostringstream lines;
    double total = 0;
    for (const OpReport& op : report.ops) {
      if (op.backward != backward) continue;
      lines << "  " << op.layer << ": " << op.op << '\n';
      for (const CandidateReport& run : op.runs) {
        print(lines, run, op.op);
        total += run.microseconds;
      }
      print_rejected(lines, op.rejected, op.op);
    }
    if (!lines.str().empty())
      out << (backward ? "\nbackward" : "\nforward") << time_text(total) << '\n' << lines.str();
  }
  return out;
}

std::ostream& operator<<(std::ostream& out, const Mismatch& mismatch) {
  return out << text(std::setprecision(8), "Mismatch in layer ", mismatch.layer, ", op ", mismatch.op, ": ",
                     mismatch.tensor, core::shape_text(mismatch.index), " is ", mismatch.value, " on ",
                     mismatch.backend, " (", mismatch.plan, ") but ", mismatch.other_value, " on ",
                     mismatch.other_backend, std::setprecision(2), "; the tolerance there is ",
                     mismatch.tolerance, ", and the whole tensor differs by ", mismatch.relative_error,
                     mismatch.culprit.empty()
                         ? ". No single op of this pass is wrong, so they do not fit together."
                         : text(". By the f64 definition, ", mismatch.culprit,
                                mismatch.culprit == "both" ? " are" : " is", " wrong."),
                     mismatch.replay_file.empty()
                         ? ""
                         : " The layer and its inputs are saved in " + mismatch.replay_file + ".");
}

std::ostream& operator<<(std::ostream& out, const CheckSummary& summary) {
  out << summary.comparisons << " op comparisons, " << summary.mismatches << " mismatches, "
      << summary.skipped << " skipped, " << summary.range_warnings << " range warnings\n";
  for (const PairCount& pair : summary.pairs) {
    out << text("  ", pair.backend, " against ",
                pair.other_backend == "oracle" ? "the f64 oracle" : pair.other_backend, ": ",
                pair.comparisons, " (", pair.convolutions, " convolutions), at worst ", std::setprecision(2),
                pair.worst, " of the tolerance\n");
  }
  if (summary.regions > 0) {
    out << text("  blocks against their plain schedules: ", summary.regions, ", at worst ",
                std::setprecision(2), summary.worst_region, " of the tolerance\n");
  }
  if (summary.out_of_range > 0) {
    out << "  judged by the f64 oracle, as the second run was out of its range: " << summary.out_of_range
        << '\n';
  }
  return out;
}

}  // namespace twinfuse
