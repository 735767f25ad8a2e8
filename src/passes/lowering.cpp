#include "passes/lowering.hpp"

#include "base/text.hpp"

namespace twinfuse::layers {

TensorId Site::parameter(const std::string& name) const { return parameters.at(core::join_path(path, name)); }

TensorId Site::gradient(const std::string& name) const { return gradients.at(core::join_path(path, name)); }

DType working_dtype(const ParameterInfo& parameter, DType activations) {
  return parameter.follows_activations() ? activations : core::Op{.dtype = activations}.stat_dtype();
}

std::vector<Schedule> plain_schedules(const core::LayerSpec& spec, const Settings& settings) {
  std::vector<Schedule> schedules;
  for (const core::PlacedLayer& placed : core::flatten(spec)) {
    if (!placed.spec->units.empty())
      schedules.emplace_back(*placed.spec, settings.dtype, settings.backward, settings.mixed,
                             settings.synchronized);
  }
  return schedules;
}

Lowered lower(const core::LayerSpec& spec, const Shape& input, const Settings& settings,
              const std::vector<Schedule>& schedules) {
  Lowered out;
  core::Program& program = out.program;
  const auto activation = [&](const Shape& shape) {
    return program.add_tensor(element_count(shape) * size_of(settings.dtype));
  };
  std::map<std::string, TensorId> parameters, gradients;
  for (const ParameterInfo& info : core::parameters(spec)) {
    const std::size_t bytes = element_count(info.shape) * size_of(working_dtype(info, settings.dtype));
    out.parameters.push_back(parameters[info.name] = program.add_tensor(bytes));
    out.gradients.push_back(
        gradients[info.name] = settings.backward && info.trainable() ? program.add_tensor(bytes) : kNoTensor);
  }

  std::vector<Backward> backwards;
  Shape shape = input;
  out.y = out.x = activation(input);
  auto schedule = schedules.begin();
  std::size_t parameters_before = 0, deciders_before = 0;
  for (const core::PlacedLayer& placed : core::flatten(spec)) {
    const core::LayerSpec& layer = *placed.spec;
    const Site site{program, out.deciders, settings, layer, placed.path, shape, parameters, gradients};
    shape = core::output_shape(layer, shape, placed.path, settings.synchronized);
    const TensorId x = std::exchange(out.y, activation(shape));
    if (layer.residual) out.z = activation(shape);
    backwards.push_back(layer.units.empty() ? write_simple(site, x, out.z, out.y)
                                            : write_block(site, *schedule++, x, out.z, out.y));
    out.member_of_step.resize(program.steps.size(), out.members.size());
    for (; deciders_before < out.deciders.size(); ++deciders_before)
      out.deciders[deciders_before].member = out.members.size();
    out.members.push_back(
        {layer, placed.path, site.input, x, kNoTensor, parameters_before, core::parameters(layer).size()});
    parameters_before += out.members.back().parameter_count;
  }
  out.forward_steps = program.steps.size();
  if (!settings.backward) {
    out.deciders.clear();
    return out;
  }

  out.dx = out.dy = activation(shape);
  if (out.z != kNoTensor) out.dz = activation(shape);
  for (std::size_t i = out.members.size(); i-- > 0;) {
    Member& member = out.members[i];
    const bool needs_dx = settings.input_gradient || member.first_parameter > 0;
    member.dy = std::exchange(out.dx, needs_dx ? activation(member.input) : kNoTensor);
    backwards[i]({member.dy, out.dx, out.dz});
    out.member_of_step.resize(program.steps.size(), i);
  }
  return out;
}

}  // namespace twinfuse::layers
