#include "layers/lowering.hpp"

#include "core/text.hpp"

namespace twinfuse::layers {
namespace {

using core::Binding;
using core::LayerKind;
using core::Op;
using core::OpKind;
using enum core::Port;

Backward write_pool(const Site& site, TensorId x, TensorId y) {
  const bool max = site.layer.kind == LayerKind::kMaxPool;
  core::Geometry window = site.layer.window;
  if (max) window.k = site.input[3];
  Op op{max ? OpKind::kMaxPool : OpKind::kAvgPool, core::place(window, site.input, site.path),
        site.settings.dtype};
  const std::string label = !site.path.empty() ? site.path : (max ? "maxpool" : "avgpool");
  const Binding forward = site.program.add(op, {{kX, x}, {kY, y}}, label);
  op.kind = max ? OpKind::kMaxPoolGrad : OpKind::kAvgPoolGrad;
  return [=](const Gradients& g) {
    if (g.dx != kNoTensor) site.program.add(op, forward.with({{kDy, g.dy}, {kDx, g.dx}}), label);
  };
}

Backward write_linear(const Site& site, TensorId x, TensorId y) {
  const core::Geometry shape = core::place(site.layer.window, site.input, site.path);
  const std::string label = site.path.empty() ? "linear" : site.path;
  const auto product = [=](OpKind kind) { return Op{kind, shape, site.settings.dtype, site.settings.tf32}; };
  const auto on_output = [=](OpKind kind) { return Op{kind, shape.output(), site.settings.dtype}; };
  const bool bias = site.layer.bias;
  const Binding forward =
      site.program.add(product(OpKind::kConvForward),
                       {{kX, x}, {kW, site.parameter("weight")}, {kY, bias ? kNoTensor : y}}, label);
  if (bias)
    site.program.add(on_output(OpKind::kBias), {{kX, forward[kY]}, {kBeta, site.parameter("bias")}, {kY, y}},
                     label);
  return [=](const Gradients& g) {
    const Binding backward = forward.with({{kDy, g.dy}, {kDx, g.dx}, {kDw, site.gradient("weight")}});
    if (bias)
      site.program.add(on_output(OpKind::kBiasGrad), {{kDy, g.dy}, {kDBeta, site.gradient("bias")}}, label);
    site.program.add(product(OpKind::kWeightGrad), backward, label);
    if (g.dx != kNoTensor) site.program.add(product(OpKind::kDataGrad), backward, label);
  };
}

}  // namespace

TensorId Site::parameter(const std::string& name) const { return parameters.at(core::join_path(path, name)); }

TensorId Site::gradient(const std::string& name) const { return gradients.at(core::join_path(path, name)); }

DType working_dtype(const ParameterInfo& parameter, DType activations) {
  return parameter.follows_activations() ? activations : Op{.dtype = activations}.stat_dtype();
}

std::vector<Schedule> plain_schedules(const core::LayerSpec& spec, const Settings& settings) {
  std::vector<Schedule> schedules;
  for (const core::PlacedLayer& placed : core::flatten(spec)) {
    if (!placed.spec->units.empty()) schedules.emplace_back(*placed.spec, settings.dtype, settings.backward);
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

  struct Written {
    Backward backward;
    Shape input;
    bool needs_dx;
  };
  std::vector<Written> written;
  Shape shape = input;
  out.y = out.x = activation(input);
  auto schedule = schedules.begin();
  bool needs_dx = settings.input_gradient;
  for (const core::PlacedLayer& placed : core::flatten(spec)) {
    const core::LayerSpec& layer = *placed.spec;
    const Site site{program, settings, layer, placed.path, shape, parameters, gradients};
    shape = core::output_shape(layer, shape, placed.path);
    const TensorId x = std::exchange(out.y, activation(shape));
    if (layer.residual) out.z = activation(shape);
    const bool linear = layer.kind == LayerKind::kLinear, block = !layer.units.empty();
    written.push_back({block ? write_block(site, *schedule++, x, out.z, out.y)
                             : (linear ? write_linear : write_pool)(site, x, out.y),
                       site.input, needs_dx});
    needs_dx = needs_dx || linear || block;
  }
  out.forward_steps = program.steps.size();
  if (!settings.backward) return out;

  out.dx = out.dy = activation(shape);
  if (out.z != kNoTensor) out.dz = activation(shape);
  for (auto layer = written.rbegin(); layer != written.rend(); ++layer) {
    const TensorId dy = std::exchange(out.dx, layer->needs_dx ? activation(layer->input) : kNoTensor);
    layer->backward({dy, out.dx, out.dz});
  }
  return out;
}

}  // namespace twinfuse::layers
