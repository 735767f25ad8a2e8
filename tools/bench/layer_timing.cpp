#include "layer_timing.hpp"

#include <algorithm>
#include <array>
#include <ostream>

#include "tensors.hpp"

namespace bench {
namespace {

using twinfuse::Buffer;
using twinfuse::ParameterInfo;
using twinfuse::Plan;
using twinfuse::TensorView;

// torch_layers.py follows these.
constexpr int kWarmUpCalls = 5;
constexpr int kRuns = 7;
constexpr double kRunMilliseconds = 25;

double median_microseconds(train::Queue& queue, const train::Queue::Work& call) {
  const auto milliseconds_each = [&](int calls) {
    return queue.milliseconds([&] {
      for (int i = 0; i < calls; ++i) call();
    }) / calls;
  };
  milliseconds_each(kWarmUpCalls);
  const int calls = std::max(static_cast<int>(kRunMilliseconds / milliseconds_each(kWarmUpCalls)), 1);
  milliseconds_each(calls);  // Brings the clocks to where they stay under load.
  std::array<double, kRuns> times{};
  for (double& time : times) time = milliseconds_each(calls);
  std::ranges::sort(times);
  return 1000 * times[kRuns / 2];
}

// A layer norm's parameters have a batch norm's kinds, so the name has to tell.
bool is_trained(const ParameterInfo& info) { return !info.name.starts_with("bn."); }

bool is_trainable(const ParameterInfo& info) { return info.trainable(); }

// Random inputs and room for the results, for any of `plans`.
class Arguments {
 public:
  Arguments(const train::Device& device, const twinfuse::Spec& spec, const std::vector<Plan>& plans,
            twinfuse::DType gradient_type, bool (*has_gradient)(const ParameterInfo&))
      : tensors_(device),
        parameters_(tensors_.parameters(spec.layer, spec.input.dtype)),
        gradients_(tensors_.gradients(spec.layer, gradient_type, has_gradient)) {
    std::size_t saved_bytes = 0, workspace_bytes = 0;
    for (const Plan& plan : plans) {
      saved_bytes = std::max(saved_bytes, plan.saved_bytes());
      workspace_bytes = std::max(workspace_bytes, plan.workspace_bytes());
    }
    saved_ = device.context.allocate(saved_bytes);
    workspace_ = device.context.allocate(workspace_bytes);

    const twinfuse::DType dtype = spec.input.dtype;
    const twinfuse::Shape &in = plans.front().input_shape(), &out = plans.front().output_shape();
    const bool residual = to_string(spec).find("residual=1") != std::string::npos;
    forward_ = {.x = tensors_.random(in, dtype),
                .z = residual ? tensors_.random(out, dtype) : TensorView{},
                .y = tensors_.zeros(out, dtype),
                .parameters = parameters_,
                .saved = saved_,
                .workspace = workspace_,
                .stream = device.queue->stream()};
    backward_ = {.x = forward_.x,
                 .y = forward_.y,
                 .dy = tensors_.random(out, dtype),
                 .dx = tensors_.zeros(in, dtype),
                 .parameters = parameters_,
                 .gradients = gradients_,
                 .saved = saved_,
                 .workspace = workspace_,
                 .stream = forward_.stream};
  }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  void forward(const Plan& plan) const { plan.forward(forward_); }
  void forward_backward(const Plan& plan) const {
    plan.forward(forward_);
    plan.backward(backward_);
  }

  void require_output() const { tensors_.require_computed("y", forward_.y); }
  void require_gradients() const {
    tensors_.require_computed("dx", backward_.dx);
    tensors_.require_computed("the weight's gradient", gradients_.front());
  }

 private:
  Tensors tensors_;
  std::vector<TensorView> parameters_, gradients_;
  Buffer saved_, workspace_;
  twinfuse::ForwardArgs forward_;
  twinfuse::BackwardArgs backward_;
};

}  // namespace

LayerTimes time_layer(const train::Device& device, const twinfuse::Spec& spec, std::ostream* explain) {
  const twinfuse::Context& context = device.context;
  const Plan eval = context.plan(spec.layer.with_mode(twinfuse::Mode::kEval), spec.input);
  const Plan training = context.plan(spec.layer, spec.input, {.frozen_bn_gradients = false});
  if (explain != nullptr) *explain << eval.report() << "\n" << training.report() << "\n";
  const Arguments arguments(device, spec, {eval, training}, spec.input.dtype, is_trained);

  LayerTimes times;
  times.forward = median_microseconds(*device.queue, [&] { arguments.forward(eval); });
  arguments.require_output();
  times.forward_backward = median_microseconds(*device.queue, [&] { arguments.forward_backward(training); });
  arguments.require_gradients();
  return times;
}

double time_block(const train::Device& device, const twinfuse::Spec& spec, std::ostream* explain) {
  const Plan plan = device.context.plan(spec.layer, spec.input, {.single_backward = true});
  if (explain != nullptr) *explain << plan.report() << "\n";
  const Arguments arguments(device, spec, {plan}, twinfuse::DType::kF32, is_trainable);

  const train::Queue::Work step = [&] { arguments.forward_backward(plan); };
  device.queue->milliseconds(step);  // A first run may load kernels, which cannot be captured.
  const train::Queue::Work replay = device.queue->capture(step);
  const double time = median_microseconds(*device.queue, replay ? replay : step);
  arguments.require_output();
  arguments.require_gradients();
  return time;
}

}  // namespace bench
