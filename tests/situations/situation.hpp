// What the tests of docs/troubleshooting.md share.
#pragma once

#include "conformance/backends.hpp"

namespace twinfuse::test {

inline const auto kGpuBackends =
    ::testing::Values(BackendChoice::kLegacy, BackendChoice::kGraph, BackendChoice::kAuto);

// Forward and backward: op by op against another backend, and as a whole against f64.
inline void expect_right(BackendChoice backend, const std::string& text) {
  const Spec spec = parse_spec(text);
  const LayerCheck check = check_layer(spec, generate_inputs(spec), {{backend}, {.tune = false}});
  EXPECT_TRUE(check.passed) << check;
  EXPECT_GT(check.backends.at(0).ops.comparisons, 0) << check;
}

inline PlanReport explain(const Context& context, const std::string& text) {
  const Spec spec = parse_spec(text);
  return context.plan(spec.layer, spec.input, {.tf32 = spec.tf32}).report();
}

// The first op of that pass whose kind and fusions, such as "conv_forward+stats", contain `part`.
inline OpReport find_op(const PlanReport& report, bool backward, const std::string& part) {
  for (const OpReport& op : report.ops) {
    if (op.backward == backward && op.op.find(part) < op.op.find(' ')) return op;
  }
  ADD_FAILURE() << "No op has " << part << " in\n" << report;
  return {};
}

// Why `backend`, or any backend if it is empty, refused the op.
inline std::vector<std::string> refusals(const OpReport& op, const std::string& backend = {}) {
  std::vector<std::string> reasons;
  for (const CandidateReport& each : op.rejected) {
    if (each.verdict == Verdict::kRefused && (backend.empty() || each.backend == backend))
      reasons.push_back(each.reason);
  }
  return reasons;
}

}  // namespace twinfuse::test

#define TWINFUSE_ON_EVERY_BACKEND(suite)                                                            \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, ::testing::Values(BackendChoice::kReference), backend_name); \
  INSTANTIATE_TEST_SUITE_P(Gpu, suite, kGpuBackends, backend_name)
