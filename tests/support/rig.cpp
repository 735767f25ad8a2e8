#include "support/rig.hpp"

#include <cmath>

#include "api/impl.hpp"

namespace twinfuse::test {
namespace {

PlanOptions with_tf32(PlanOptions options, bool tf32) {
  options.tf32 = tf32;
  return options;
}

}  // namespace

double relative_error(const Values& values, const Values& right) {
  double difference = 0, size = 0;
  EXPECT_EQ(values.size(), right.size());
  for (std::size_t i = 0; i < right.size(); ++i) {
    difference += (values.at(i) - right[i]) * (values.at(i) - right[i]);
    size += right[i] * right[i];
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

std::string error_of(ErrorCode code, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "Nothing was thrown.";
  return {};
}

Rig::Rig(Context context, const std::string& spec, const PlanOptions& options)
    : Rig(std::move(context), parse_spec(spec), options) {}

Rig::Rig(Context context, const Spec& spec, const PlanOptions& options)
    : context_(std::move(context)),
      plan_(context_.plan(spec.layer, spec.input, with_tf32(options, spec.tf32))),
      saved_(context_.allocate(plan_.saved_bytes())),
      workspace_(context_.allocate(plan_.workspace_bytes(Layouts::kAny))) {
  // A frozen layer has the same inputs and, like a synchronized one, takes one value a channel.
  const TensorFile inputs =
      generate_inputs(options.all_reduce ? Spec{spec.layer.with_mode(Mode::kFrozen), spec.input} : spec);
  const bool backward = inputs.tensors.contains("dy");
  const DType dtype = plan_.dtype(), wide = dtype == DType::kF64 ? dtype : DType::kF32;
  const auto result = [&](const std::string& name, const Shape& shape, DType type) {
    results_.push_back(name);
    return add(name, shape, type);
  };
  for (const core::Terminal& terminal : plan_.impl().terminals()) {
    const Shape shape = plan_.impl().dense_view(terminal.name).shape;
    const bool wanted = terminal.name == "x" ? options.input_gradient : terminal.has_gradient;
    if (terminal.is_output() || (backward && wanted))
      result(terminal.is_output() ? terminal.name : terminal.gradient_name, shape, dtype);
  }
  for (const ParameterInfo& info : plan_.parameters()) {
    parameters.push_back(info.trainable() ? add(info.name, info.shape, wide)
                                          : result(info.name, info.shape, wide));
    gradients.push_back(backward && info.trainable() ? result("grad." + info.name, info.shape, wide)
                                                     : TensorView{});
  }
  for (const auto& [name, tensor] : inputs.tensors) {
    if (!views_.contains(name)) add(name, tensor.shape, dtype);
    set(name, tensor.values());
    inputs_.push_back(name);
  }
  activations_ = std::make_shared<core::TerminalViews>(plan_.impl().terminals(),
                                                       [&](const std::string& name) { return view(name); });
}

TensorView Rig::add(const std::string& name, const Shape& shape, DType dtype) {
  return views_[name] = {
             buffers_.emplace_back(context_.allocate(element_count(shape) * size_of(dtype))).data(), dtype,
             shape};
}

TensorView Rig::view(const std::string& name) const {
  return views_.contains(name) ? views_.at(name) : TensorView{};
}

Values Rig::get(const std::string& name) const {
  const TensorView& from = views_.at(name);
  HostTensor host{from.dtype, from.shape,
                  std::vector<std::byte>(element_count(from.shape) * size_of(from.dtype))};
  context_.copy(host.bytes.data(), from.data, host.bytes.size());
  return host.values();
}

void Rig::set(const std::string& name, const Values& values) {
  const TensorView& to = views_.at(name);
  const HostTensor host = HostTensor::from_values(values, to.shape, to.dtype);
  context_.copy(to.data, host.bytes.data(), host.bytes.size());
}

void Rig::set(const std::string& name, const std::function<double(std::size_t)>& value_at) {
  Values values(element_count(views_.at(name).shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = value_at(i);
  set(name, values);
}

void Rig::fill(const std::string& name, double value) {
  set(name, [&](std::size_t /*index*/) { return value; });
}

void Rig::copy_inputs(const Rig& other) {
  for (const std::string& name : inputs_) set(name, other.get(name));
}

std::map<std::string, Values> Rig::results() const {
  std::map<std::string, Values> all;
  for (const std::string& name : results_) all[name] = get(name);
  return all;
}

ForwardArgs Rig::forward_args() const {
  ForwardArgs args = activations_->forward();
  args.parameters = parameters;
  args.saved = saved_;
  args.workspace = workspace_;
  return args;
}

BackwardArgs Rig::backward_args() const {
  BackwardArgs args = activations_->backward();
  args.parameters = parameters;
  args.gradients = gradients;
  args.saved = saved_;
  args.workspace = workspace_;
  return args;
}

void Rig::forward(bool check) const {
  ForwardArgs args = forward_args();
  args.check = check;
  plan_.forward(args);
}

void Rig::backward(bool check) const {
  BackwardArgs args = backward_args();
  args.check = check;
  plan_.backward(args);
}

}  // namespace twinfuse::test
