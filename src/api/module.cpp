#include "twinfuse/module.hpp"

#include <algorithm>
#include <list>

#include "base/text.hpp"
#include "network/builders.hpp"
#include "twinfuse/fold.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse {
namespace {

constexpr std::size_t kKeptPlans = 256;

Layouts layouts_for(std::initializer_list<const TensorView*> views) {
  const bool dense = std::ranges::all_of(views, [](const TensorView* view) {
    return view->strides.empty() && reinterpret_cast<std::uintptr_t>(view->data) % 16 == 0;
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
  Buffer saved = {}, workspace = {}, y = {}, dx = {}, dz = {};
  std::int64_t steps = 0;

  // Of the last forward that succeeded.
  std::optional<Plan> plan = {};
  TensorView x = {}, output = {}, residual_gradient = {};
  bool checked = false;

  const Buffer& fit(Buffer& buffer, std::size_t bytes) const {
    if (buffer.bytes() >= bytes) return buffer;
    buffer = {};
    return buffer = context.allocate(bytes);
  }

  TensorView activation(Buffer& buffer, const Shape& shape, DType dtype) const {
    return {fit(buffer, element_count(shape) * size_of(dtype)).data(), dtype, shape};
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
  State& state = *state_;
  const Plan plan = state.plan_for(shape_of(x));
  state.plan.reset();
  const bool check = state.context.check_due(state.steps);
  TensorView y = state.activation(state.y, plan.output_shape(), plan.dtype());
  plan.forward({.x = x,
                .z = z,
                .y = y,
                .parameters = state.parameters,
                .saved = state.fit(state.saved, plan.saved_bytes()),
                .workspace = state.fit(state.workspace, plan.workspace_bytes(layouts_for({&x, &z}))),
                .stream = state.options.stream,
                .check = check});
  ++state.steps;
  state.plan = plan;
  state.x = x;
  state.output = y;
  state.checked = check;
  return y;
}

TensorView Module::backward(const TensorView& dy, bool accumulate) {
  State& state = *state_;
  const Plan& plan = state.last_plan();
  TensorView dx;
  if (state.options.input_gradient) dx = state.activation(state.dx, state.x.shape, plan.dtype());
  if (state.layer.network().has_residual())
    state.residual_gradient = state.activation(state.dz, plan.output_shape(), plan.dtype());
  plan.backward({.x = state.x,
                 .y = state.output,
                 .dy = dy,
                 .dx = dx,
                 .dz = state.residual_gradient,
                 .parameters = state.parameters,
                 .gradients = state.gradients,
                 .saved = state.saved,
                 .workspace = state.fit(state.workspace, plan.workspace_bytes(layouts_for({&state.x, &dy}))),
                 .stream = state.options.stream,
                 .accumulate = accumulate,
                 .check = state.checked});
  return dx;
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
