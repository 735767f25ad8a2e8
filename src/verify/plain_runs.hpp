// A layer on the CPU in its plain schedule, in any type, with the decisions of another run if need be.
#pragma once

#include <map>

#include "runtime/jitter.hpp"
#include "verify/run_layer.hpp"

namespace twinfuse::api {

// For each of a layer's deciders, in host memory. Empty where backward has no use for them.
using LayerDecisions = std::vector<Buffer>;

struct TestedDecisions {
  LayerDecisions taken, reversed;  // See layers::Decisions.
};

class PlainRuns {
 public:
  explicit PlainRuns(Spec spec);

  // Those of a run in any context, whose backward pass is about to start.
  TestedDecisions download(const Context& context, const Plan& plan, const BackwardArgs& args) const;

  // Follows `imposed`, unless that is empty.
  TensorFile run(DType dtype, const TensorFile& inputs, const LayerDecisions& imposed,
                 const layers::Executable::Tracer& tracer = {});
  layers::Executable::Tracer jitter(const layers::Disturbance& how, std::uint64_t run) const;

  // The decisions of the f64 run; but those of `tested` where they differ within what `rounding` does to a
  // run in `precision`.
  LayerDecisions reconcile(const LayerDecisions& tested, const TensorFile& inputs, DType precision,
                           const layers::Disturbance& rounding);

 private:
  // For each decider, the input of its activation or max pool.
  using Deciding = std::vector<std::vector<double>>;

  const Plan& plan_in(DType dtype);
  // With `margins`, an f64 run in which each activation moves the results that are in doubt.
  Deciding deciding_values(DType dtype, const TensorFile& inputs, const layers::Executable::Tracer& tracer,
                           LayerDecisions* own, const std::vector<double>* margins = nullptr);

  std::shared_ptr<Context::Impl> engine_;
  Context cpu_;
  Spec spec_;
  std::map<DType, Plan> plans_;
};

}  // namespace twinfuse::api
