#include "twinfuse/profile.hpp"

#include "api/impl.hpp"
#include "twinfuse/verify.hpp"
#include "verify/layer_inputs.hpp"
#include "verify/run_layer.hpp"

namespace twinfuse {

Profile profile(const Plan& plan, const ForwardArgs& forward) {
  return plan.impl().profile(forward, std::nullopt);
}

Profile profile(const Plan& plan, const ForwardArgs& forward, const BackwardArgs& backward) {
  return plan.impl().profile(forward, backward);
}

Profile profile(const Context& context, const Spec& spec) {
  const Plan plan = api::plan_spec(context, spec);
  const std::map<std::string, HostTensor> inputs = api::layer_inputs(spec, generate_inputs(spec)).tensors;
  std::vector<Buffer> buffers;
  const auto like = [&](TensorView view) {
    view.data =
        buffers.emplace_back(context.allocate(element_count(view.shape) * size_of(view.dtype))).data();
    return view;
  };
  // A weight's values are drawn alike, so they need not be reordered to stand in the layout of `form`.
  const auto upload = [&](const std::string& name, const TensorView& form) {
    TensorView view = like(form);
    context.copy(view.data, inputs.at(name).bytes.data(), inputs.at(name).bytes.size());
    return view;
  };

  std::vector<TensorView> parameters, gradients;
  for (const ParameterInfo& info : plan.parameters()) {
    parameters.push_back(upload(info.name, info.view(nullptr, inputs.at(info.name).dtype)));
    gradients.push_back(info.trainable() && inputs.contains("dy") ? like(parameters.back()) : TensorView{});
  }
  const Buffer saved = context.allocate(plan.saved_bytes()),
               workspace = context.allocate(plan.workspace_bytes());
  const core::TerminalViews views(plan.impl().terminals(), [&](const std::string& name) {
    const TensorView form = plan.impl().dense_view(name);
    return inputs.contains(name) ? upload(name, form) : like(form);
  });
  ForwardArgs forward = views.forward();
  BackwardArgs backward = views.backward();
  backward.parameters = forward.parameters = parameters;
  backward.saved = forward.saved = saved;
  backward.workspace = forward.workspace = workspace;
  backward.gradients = gradients;
  return inputs.contains("dy") ? profile(plan, forward, backward) : profile(plan, forward);
}

}  // namespace twinfuse
