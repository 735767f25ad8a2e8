#include "verify/run_layer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "io/host_tensor.hpp"
#include "network/shapes.hpp"
#include "verify/layer_inputs.hpp"

namespace twinfuse {
namespace {

using core::require;
using core::shape_text;

// Of results, and of parameters that do not follow the activations.
DType wide_dtype(const Spec& spec) { return spec.input.dtype == DType::kF64 ? DType::kF64 : DType::kF32; }

// [N, C] for [N, 1, 1, C]; any other shape stays.
Shape squeezed(const Shape& shape) { return shape[1] * shape[2] == 1 ? Shape{shape[0], shape[3]} : shape; }

// The tensor may have either shape.
HostTensor take(const TensorFile& inputs, const std::string& name, const Shape& shape,
                const Shape& other_shape, std::string_view layout, DType dtype) {
  const auto found = inputs.tensors.find(name);
  require(found != inputs.tensors.end(), "The inputs have no tensor '", name,
          "'; the layer needs one of shape ", shape_text(shape), layout, ".");
  const HostTensor& tensor = found->second;
  require(tensor.shape == shape || tensor.shape == other_shape, "The tensor '", name, "' has the shape ",
          shape_text(tensor.shape), ", but the layer needs ", shape_text(shape), layout, ".");
  require(core::is_floating(tensor.dtype), "The tensor '", name, "' has the type ", to_string(tensor.dtype),
          ", but the layer needs f16, bf16, f32 or f64.");
  io::require_whole(tensor, name);
  return io::convert(tensor, dtype);
}

// cuDNN answers a bias that is shaped like the output with a bare BAD_PARAM.
void require_per_channel(const TensorFile& inputs, const ParameterInfo& bias) {
  const auto found = inputs.tensors.find(bias.name);
  if (found == inputs.tensors.end() || found->second.shape == bias.shape) return;
  const Shape& shape = found->second.shape;
  core::fail(
      ErrorCode::kInvalidArgument, "The tensor '", bias.name, "' has the shape ", shape_text(shape),
      ", but the layer needs ", shape_text(bias.shape), ": a bias has one value per output channel.",
      shape.size() > 1 ? " A full tensor goes in z, which convbias and convbn take with residual=1." : "");
}

// Tensors where a context computes, which live as long as this does.
class DeviceTensors {
 public:
  explicit DeviceTensors(const Context& context) : context_(context) {}

  TensorView make(const Shape& shape, DType dtype) {
    // An empty tensor gets an address too, since a null one means "not given".
    buffers_.push_back(context_.allocate(std::max<std::int64_t>(element_count(shape), 1) * size_of(dtype)));
    return {buffers_.back().data(), dtype, shape};
  }

  TensorView upload(const HostTensor& tensor, const Shape& shape) {
    TensorView view = make(shape, tensor.dtype);
    if (!tensor.bytes.empty()) context_.copy(view.data, tensor.bytes.data(), tensor.bytes.size());
    return view;
  }

  HostTensor download(const TensorView& view, const Shape& shape, DType dtype) const {
    HostTensor tensor = io::make_tensor(shape, view.dtype);
    if (!tensor.bytes.empty()) context_.copy(tensor.bytes.data(), view.data, tensor.bytes.size());
    return io::convert(tensor, dtype);
  }

 private:
  const Context& context_;
  std::vector<Buffer> buffers_;
};

}  // namespace

TensorFile api::layer_inputs(const Spec& spec, const TensorFile& inputs) {
  const core::Network& layer = spec.layer.network();
  const std::vector<Shape> shapes = core::shapes(layer, core::input_shape(layer, spec.input));
  const bool backward = inputs.tensors.contains("dy");
  require(
      !backward || core::has_backward(layer),
      "The inputs have a tensor 'dy', but mode=eval has no backward pass. Use mode=frozen, or leave it out.");
  TensorFile used;
  for (const core::Terminal& terminal : core::terminals(layer)) {
    const std::string& name = terminal.is_output() ? terminal.gradient_name : terminal.name;
    const Shape& shape = shapes[terminal.node];
    if (backward || !terminal.is_output())
      used.tensors[name] =
          take(inputs, name, shape, squeezed(shape), ", which is [N, H, W, C]", spec.input.dtype);
  }
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    const DType dtype = parameter.follows_activations() ? spec.input.dtype : wide_dtype(spec);
    if (parameter.kind == ParameterKind::kBias) require_per_channel(inputs, parameter);
    if (parameter.trainable() || inputs.tensors.contains(parameter.name)) {
      const char* layout =
          parameter.kind == ParameterKind::kConvWeight ? ", which is [K, C / groups, R, S]" : "";
      used.tensors[parameter.name] =
          take(inputs, parameter.name, parameter.shape, parameter.shape, layout, dtype);
    } else {
      const std::vector<double> initial(parameter.shape[0],
                                        parameter.kind == ParameterKind::kRunningVar ? 1 : 0);
      used.tensors[parameter.name] = HostTensor::from_values(initial, parameter.shape, dtype);
    }
  }
  return used;
}

Plan api::plan_spec(const Context& context, const Spec& spec) {
  return context.plan(spec.layer, spec.input, spec.tf32 ? PlanOptions{} : PlanOptions{.tf32 = false});
}

TensorFile run_layer(const Context& context, const Spec& spec, const TensorFile& inputs, bool check) {
  // Bad inputs are refused before anything is planned.
  const TensorFile given = api::layer_inputs(spec, inputs);
  return api::run_plan(context, api::plan_spec(context, spec), spec, given, {.check = check});
}

TensorFile api::run_plan(const Context& context, const Plan& plan, const Spec& spec, const TensorFile& inputs,
                         const RunHooks& hooks) {
  const std::map<std::string, HostTensor>& given = inputs.tensors;
  const layers::Executable::Tracer* const tracer = hooks.tracer ? &hooks.tracer : nullptr;
  const DType wide = wide_dtype(spec);
  const bool backward = given.contains("dy"), flat = given.at("x").shape != plan.input_shape();
  const Buffer saved = context.allocate(plan.saved_bytes()),
               workspace = context.allocate(plan.workspace_bytes());
  DeviceTensors device(context);
  TensorFile results;

  std::vector<TensorView> parameters;
  for (const ParameterInfo& info : plan.parameters()) {
    parameters.push_back(device.upload(given.at(info.name), info.shape));
  }
  // What is not given is a result.
  std::map<std::string, TensorView> made;
  const core::TerminalViews views(plan.impl().terminals(), [&](const std::string& name) {
    const Shape shape = plan.impl().dense_view(name).shape;
    return given.contains(name) ? device.upload(given.at(name), shape)
                                : made[name] = device.make(shape, plan.dtype());
  });
  const auto complete = [&](auto args) {
    args.parameters = parameters;
    args.saved = saved;
    args.workspace = workspace;
    args.check = hooks.check;
    return args;
  };
  plan.impl().forward(complete(views.forward()), tracer);

  std::vector<TensorView> gradients(parameters.size());
  if (backward) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (plan.parameters()[i].trainable()) gradients[i] = device.make(parameters[i].shape, wide);
    }
    BackwardArgs args = complete(views.backward());
    args.gradients = gradients;
    if (hooks.before_backward) hooks.before_backward(args);
    plan.impl().backward(args, tracer);
  }
  for (const core::Terminal& terminal : plan.impl().terminals()) {
    if (terminal.is_output()) {
      const TensorView& view = made.at(terminal.name);
      results.tensors[terminal.name] = device.download(view, flat ? squeezed(view.shape) : view.shape, wide);
    } else if (backward && terminal.has_gradient) {
      results.tensors[terminal.gradient_name] =
          device.download(made.at(terminal.gradient_name), given.at(terminal.name).shape, wide);
    }
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const ParameterInfo& info = plan.parameters()[i];
    if (!info.trainable()) {
      results.tensors[info.name] = device.download(parameters[i], info.shape, wide);
    } else if (gradients[i].data != nullptr) {
      results.tensors[api::kGradientPrefix + info.name] = device.download(gradients[i], info.shape, wide);
    }
  }
  return results;
}

}  // namespace twinfuse
