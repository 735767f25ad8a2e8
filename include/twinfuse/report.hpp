// What a plan runs, and what the checks found.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "twinfuse/tensor.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

enum class Verdict {
  kChosen,
  kSlower,
  kRefused,  // The backend cannot do it.
  kWrong,    // It ran, and its numbers failed admission.
  kBanned,   // A check during training found it wrong, or its engine once left the GPU unusable.
};

std::string_view to_string(Verdict verdict);

// One way to run an op.
struct CandidateReport {
  std::string op;
  std::string backend;
  std::string plan;  // Empty where the backend refused the op as a whole.
  Verdict verdict = Verdict::kChosen;
  std::string reason;
  double microseconds = 0;  // Zero if it was not timed.
};

struct OpReport {
  std::string layer;  // Such as "layer1.0.conv2".
  std::string op;
  bool backward = false;
  std::vector<CandidateReport> runs;  // In order. Several if the op runs as its decomposition.
  std::vector<CandidateReport> rejected;
};

struct ScheduleReport {
  std::string layer;
  std::string schedule;
  std::vector<CandidateReport> rejected;  // Fused ops of other schedules that were refused, wrong or banned.
};

struct PlanReport {
  std::string spec;
  std::string backend;
  std::string device;
  std::vector<ScheduleReport> schedules;
  std::vector<OpReport> ops;
};

// Two runs of one op, or of one block, on the same inputs that differ by more than rounding.
struct Mismatch {
  std::string layer;
  std::string op;
  std::string tensor;
  Shape index;  // Of the worst element.
  std::string backend;
  std::string plan;
  double value = 0;
  std::string other_backend;
  double other_value = 0;
  double tolerance = 0;       // At that element.
  double relative_error = 0;  // Norm of the difference over the norm of the other result.
  std::string
      culprit;  // The backend that the op's f64 definition puts in the wrong, or "both". Empty for a block.
  std::string replay_file = {};  // See ContextOptions::replay_directory.
};

// How often ops that ran on `backend` were compared with `other_backend`. "oracle" is f64.
struct PairCount {
  std::string backend;
  std::string other_backend;
  std::int64_t comparisons = 0;
  std::int64_t convolutions = 0;  // Those of them that were a convolution or one of its gradients.
  double worst = 0;               // The largest share of its tolerance that a comparison used.
};

// Totals over a context's checked calls.
struct CheckSummary {
  std::int64_t comparisons = 0;
  std::int64_t mismatches = 0;
  std::int64_t skipped = 0;         // No memory for the scratch copies, or nothing finite to compare.
  std::int64_t range_warnings = 0;  // Statistics outside the range of cuDNN's forms, in unchecked calls too.
  std::vector<PairCount> pairs;
  std::vector<Mismatch> first_mismatches;  // At most 100.
  std::int64_t regions = 0;  // Passes through a block that were compared with its plain schedule.
  double worst_region = 0;   // The largest share of its tolerance that one of those used.
  // Second runs that failed outside their form's range, so that the definition judged the live op instead.
  std::int64_t out_of_range = 0;
};

std::ostream& operator<<(std::ostream& out, const PlanReport& report);
std::ostream& operator<<(std::ostream& out, const Mismatch& mismatch);
std::ostream& operator<<(std::ostream& out, const CheckSummary& summary);

// Each gives one JSON object on one line. A number that is not finite becomes null.
std::string to_json(const PlanReport& report);
std::string to_json(const CheckSummary& summary);

}  // namespace twinfuse
#pragma GCC visibility pop
