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
    if (!inputs.contains(name)) return TensorView{};
    TensorView view = like(form);
    context.copy(view.data, inputs.at(name).bytes.data(), inputs.at(name).bytes.size());
    return view;
  };

  const TensorView in{nullptr, plan.dtype(), plan.input_shape()},
      out{nullptr, plan.dtype(), plan.output_shape()};
  std::vector<TensorView> parameters, gradients;
  for (const ParameterInfo& info : plan.parameters()) {
    parameters.push_back(upload(info.name, info.view(nullptr, inputs.at(info.name).dtype)));
    gradients.push_back(info.trainable() && inputs.contains("dy") ? like(parameters.back()) : TensorView{});
  }
  const Buffer saved = context.allocate(plan.saved_bytes()),
               workspace = context.allocate(plan.workspace_bytes());
  const ForwardArgs forward{.x = upload("x", in),
                            .z = upload("z", out),
                            .y = like(out),
                            .parameters = parameters,
                            .saved = saved,
                            .workspace = workspace};
  if (!inputs.contains("dy")) return profile(plan, forward);
  return profile(plan, forward,
                 {.x = forward.x,
                  .y = forward.y,
                  .dy = upload("dy", out),
                  .dx = like(in),
                  .dz = inputs.contains("z") ? like(out) : TensorView{},
                  .parameters = parameters,
                  .gradients = gradients,
                  .saved = saved,
                  .workspace = workspace});
}

}  // namespace twinfuse
