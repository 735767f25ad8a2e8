// Conv + BN statistics and the backward pass on cudnnFusedOps and on the graph API: do they agree, and which
// is faster on this GPU?
#include "check.hpp"
#include "twinfuse/twinfuse.hpp"

namespace {

using twinfuse::BackendChoice;

// Prints what runs, and returns the sum of the times that tuning took for it.
double microseconds(BackendChoice backend, const twinfuse::Spec& spec) {
  const twinfuse::PlanReport report =
      twinfuse::Context({.backend = backend}).plan(spec.layer, spec.input).report();
  std::cout << '\n' << report;
  double total = 0;
  for (const twinfuse::OpReport& op : report.ops) {
    for (const twinfuse::CandidateReport& run : op.runs) total += run.microseconds;
  }
  return total;
}

int run() {
  if (const twinfuse::Context context; !context.on_gpu())
    return example::without_gpu(context.device_description());
  const twinfuse::Spec spec =
      twinfuse::parse_spec("convbn n=32 c=64 h=28 w=28 k=64 r=3 pad=1 act=relu dtype=f16");

  // Each op of one API is run again on the other, and each API's results are compared with f64.
  const twinfuse::LayerCheck check = twinfuse::check_layer(
      spec, twinfuse::generate_inputs(spec), {.backends = {BackendChoice::kLegacy, BackendChoice::kGraph}});
  std::cout << check;

  const double legacy = microseconds(BackendChoice::kLegacy, spec);
  const double graph = microseconds(BackendChoice::kGraph, spec);
  std::cout << "\nThe two APIs " << (check.passed ? "agree" : "DO NOT AGREE")
            << ". Forward and backward take " << legacy << " us on legacy and " << graph
            << " us on graph, so " << (legacy < graph ? "legacy" : "graph") << " is faster here.\n";
  return check.passed ? 0 : 1;
}

}  // namespace

int main() { return example::exit_status(run); }
