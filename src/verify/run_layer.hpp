// run_layer for callers inside the library, who look into the run.
#pragma once

#include "api/impl.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse::api {

struct RunHooks {
  bool check = false;
  layers::Executable::Tracer tracer = {};
  std::function<void(const BackwardArgs&)> before_backward = {};
};

Plan plan_spec(const Context& context, const Spec& spec);
// `plan` is the spec's, in that context, and `inputs` are what layer_inputs gives for the spec.
TensorFile run_plan(const Context& context, const Plan& plan, const Spec& spec, const TensorFile& inputs,
                    const RunHooks& hooks);

}  // namespace twinfuse::api
