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

}  // namespace

LayerTimes time_layer(const train::Device& device, const twinfuse::Spec& spec, std::ostream* explain) {
  const twinfuse::Context& context = device.context;
  const Plan eval = context.plan(spec.layer.with_mode(twinfuse::Mode::kEval), spec.input);
  const Plan training = context.plan(spec.layer, spec.input, {.frozen_bn_gradients = false});
  if (explain != nullptr) *explain << eval.report() << "\n" << training.report() << "\n";

  const twinfuse::DType dtype = spec.input.dtype;
  const twinfuse::Shape &in = eval.input_shape(), &out = eval.output_shape();
  const bool residual = to_string(spec).find("residual=1") != std::string::npos;
  Tensors tensors(device);
  const std::vector<TensorView> parameters = tensors.parameters(spec.layer, dtype);
  const std::vector<TensorView> gradients = tensors.gradients(spec.layer, dtype, is_trained);
  const Buffer saved = context.allocate(std::max(eval.saved_bytes(), training.saved_bytes()));
  const Buffer workspace = context.allocate(std::max(eval.workspace_bytes(), training.workspace_bytes()));
  const twinfuse::ForwardArgs forward{.x = tensors.random(in, dtype),
                                      .z = residual ? tensors.random(out, dtype) : TensorView{},
                                      .y = tensors.zeros(out, dtype),
                                      .parameters = parameters,
                                      .saved = saved,
                                      .workspace = workspace,
                                      .stream = device.queue->stream()};
  const twinfuse::BackwardArgs backward{.x = forward.x,
                                        .y = forward.y,
                                        .dy = tensors.random(out, dtype),
                                        .dx = tensors.zeros(in, dtype),
                                        .parameters = parameters,
                                        .gradients = gradients,
                                        .saved = saved,
                                        .workspace = workspace,
                                        .stream = forward.stream};

  LayerTimes times;
  times.forward = median_microseconds(*device.queue, [&] { eval.forward(forward); });
  tensors.require_computed("y", forward.y);
  times.forward_backward = median_microseconds(*device.queue, [&] {
    training.forward(forward);
    training.backward(backward);
  });
  tensors.require_computed("dx", backward.dx);
  tensors.require_computed("the weight's gradient", gradients.front());
  return times;
}

}  // namespace bench
