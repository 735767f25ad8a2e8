#include "twinfuse/module.hpp"

#include <algorithm>
#include <list>
#include <map>

#include "base/text.hpp"
#include "network/builders.hpp"
#include "network/terminals.hpp"
#include "twinfuse/fold.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse {
namespace {

constexpr std::size_t kKeptPlans = 256;

Layouts layouts_for(const std::vector<TensorView>& views) {
  const bool dense = std::ranges::all_of(views, [](const TensorView& view) {
    return view.strides.empty() && reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
  });
  return dense ? Layouts::kDense : Layouts::kAny;
}

InputShape shape_of(const TensorView& x) {
  core::require(x.shape.size() == 4 || x.shape.size() == 2, "The tensor x has shape ",
                core::shape_text(x.shape), "; it must be [N, H, W, C] or [N, C].");
  return x.shape.size() == 2 ? InputShape{x.shape[0], 1, 1, x.dtype}
                             : InputShape{x.shape[0], x.shape[1], x.shape[2], x.dtype};
}

}  // namespace

struct Module::State {
  Context context;
  Layer layer;
  ModuleOptions options;
  std::vector<Buffer> storage = {};
  std::vector<TensorView> parameters = {}, gradients = {};
  std::list<std::pair<std::string, Plan>> plans = {};  // By spec text, the most recently used first.
  Buffer saved = {}, workspace = {};
  std::map<std::string, Buffer> results = {};  // By their names in tensor files.
  std::int64_t steps = 0;

  // Of the last forward that succeeded.
  std::optional<Plan> plan = {};
  std::vector<TensorView> inputs = {}, outputs = {};  // x and y first.
  TensorView residual_gradient = {};
  bool checked = false;

  const Buffer& fit(Buffer& buffer, std::size_t bytes) const {
    if (buffer.bytes() >= bytes) return buffer;
    buffer = {};
    return buffer = context.allocate(bytes);
  }

  TensorView result(const std::string& name, const Shape& shape, DType dtype) {
    return {fit(results[name], element_count(shape) * size_of(dtype)).data(), dtype, shape};
  }

  Plan plan_for(const InputShape& input) {
    const std::string key = to_string(Spec{layer, input});
    std::erase_if(plans, [](const auto& entry) { return entry.second.outdated(); });
    const auto found = std::ranges::find_if(plans, [&](const auto& entry) { return entry.first == key; });
    if (found != plans.end()) {
      plans.splice(plans.begin(), plans, found);
    } else {
      plans.emplace_front(key, context.plan(layer, input, {.input_gradient = options.input_gradient}));
      if (plans.size() > kKeptPlans) plans.pop_back();
    }
    return plans.front().second;
  }

  const std::vector<TensorView>& forward(std::vector<TensorView> given, const TensorView& z) {
    core::require(!given.empty(), "The call has no inputs.");
    const Plan next = plan_for(shape_of(given.front()));
    plan.reset();
    checked = context.check_due(steps);
    inputs = given;
    outputs = {result("y", next.output_shape(), next.dtype())};
    for (const TensorInfo& info : next.more_outputs())
      outputs.push_back(result(info.name, info.shape, next.dtype()));
    given.push_back(z);
    next.forward({.x = inputs.front(),
                  .z = z,
                  .y = outputs.front(),
                  .parameters = parameters,
                  .saved = fit(saved, next.saved_bytes()),
                  .workspace = fit(workspace, next.workspace_bytes(layouts_for(given))),
                  .stream = options.stream,
                  .check = checked,
                  .more_inputs = std::span(inputs).subspan(1),
                  .more_outputs = std::span(outputs).subspan(1)});
    ++steps;
    plan = next;
    return outputs;
  }

  const Plan& last_plan() const {
    if (!plan) core::fail(ErrorCode::kInvalidArgument, "The module has not run forward yet.");
    return *plan;
  }
};

Module::Module(Context context, Layer layer, const ModuleOptions& options)
    : state_(std::make_unique<State>(State{std::move(context), std::move(layer), options})) {
  State& state = *state_;
  for (const ParameterInfo& info : state.layer.parameters()) {
    const std::vector<float> values = info.initial_values(options.seed);
    const std::size_t bytes = values.size() * sizeof(float);
    const auto allocate = [&] {
      return info.view(state.storage.emplace_back(state.context.allocate(bytes)).data());
    };
    state.parameters.push_back(allocate());
    state.gradients.push_back(info.trainable() ? allocate() : TensorView{});
    state.context.copy(state.parameters.back().data, values.data(), bytes, options.stream);
  }
}

Module::Module(Module&&) noexcept = default;
Module& Module::operator=(Module&&) noexcept = default;
Module::~Module() = default;

TensorView Module::forward(const TensorView& x, const TensorView& z) {
  return state_->forward({x}, z).front();
}

std::vector<TensorView> Module::forward_all(const std::vector<TensorView>& inputs) {
  return state_->forward(inputs, {});
}

TensorView Module::backward(const TensorView& dy, bool accumulate) {
  return backward_all({dy}, accumulate).front();
}

std::vector<TensorView> Module::backward_all(const std::vector<TensorView>& output_gradients,
                                             bool accumulate) {
  State& state = *state_;
  const Plan& plan = state.last_plan();
  core::require(!output_gradients.empty(), "The call has no gradients of outputs.");
  std::vector<TensorView> gradients{state.options.input_gradient
                                        ? state.result("dx", state.inputs.front().shape, plan.dtype())
                                        : TensorView{}};
  for (const TensorInfo& info : plan.more_inputs())
    gradients.push_back(info.has_gradient
                            ? state.result(core::kGradientPrefix + info.name, info.shape, plan.dtype())
                            : TensorView{});
  if (state.layer.network().has_residual())
    state.residual_gradient = state.result("dz", plan.output_shape(), plan.dtype());
  std::vector<TensorView> given = state.inputs;
  given.insert(given.end(), output_gradients.begin(), output_gradients.end());
  plan.backward({.x = state.inputs.front(),
                 .y = state.outputs.front(),
                 .dy = output_gradients.front(),
                 .dx = gradients.front(),
                 .dz = state.residual_gradient,
                 .parameters = state.parameters,
                 .gradients = state.gradients,
                 .saved = state.saved,
                 .workspace = state.fit(state.workspace, plan.workspace_bytes(layouts_for(given))),
                 .stream = state.options.stream,
                 .accumulate = accumulate,
                 .check = state.checked,
                 .more_inputs = std::span(state.inputs).subspan(1),
                 .more_outputs = std::span(state.outputs).subspan(1),
                 .more_output_gradients = std::span(output_gradients).subspan(1),
                 .more_input_gradients = std::span(gradients).subspan(1)});
  return gradients;
}

Module Module::fold() const {
  const State& state = *state_;
  Module folded(state.context, core::folded(state.layer), state.options);
  twinfuse::fold(state.context, state.layer, state.parameters, folded.parameters()[0], folded.parameters()[1],
                 state.options.stream);
  return folded;
}

TensorView Module::residual_gradient() const { return state_->residual_gradient; }
const Layer& Module::layer() const { return state_->layer; }
void Module::set_mode(Mode mode, std::string_view path) {
  state_->layer = state_->layer.with_mode(mode, path);
}
std::span<const TensorView> Module::parameters() const { return state_->parameters; }
std::span<const TensorView> Module::gradients() const { return state_->gradients; }
const Plan& Module::plan() const { return state_->last_plan(); }

}  // namespace twinfuse
