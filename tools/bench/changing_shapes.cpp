#include "changing_shapes.hpp"

#include <algorithm>
#include <map>
#include <ostream>

#include "tensors.hpp"
#include "train_demo/models.hpp"
#include "train_demo/stopwatch.hpp"

namespace bench {
namespace {

using twinfuse::Buffer;
using twinfuse::DType;
using twinfuse::InputShape;
using twinfuse::Plan;
using twinfuse::TensorView;

// torch_layers.py follows these.
constexpr int kChannels = 3, kClasses = 1000;
constexpr float kLossScale = 256;  // Keeps f16 gradients from underflowing.

twinfuse::Layer frozen_resnet50() {
  constexpr train::ImageShape kAnyLargeImage{.height = 224, .width = 224, .channels = kChannels};
  return train::build_network(train::find_model("resnet50"), kAnyLargeImage, kClasses)
      .with_mode(twinfuse::Mode::kFrozen);
}

// What a detection trainer would keep: a plan for each size, and two buffers that only grow.
class Stepper {
 public:
  // Every input is the start of one block of random values, which has room for `largest`.
  Stepper(const train::Device& device, const InputShape& largest)
      : device_(device),
        tensors_(device),
        parameters_(tensors_.parameters(network_, DType::kF32)),
        gradients_(tensors_.gradients(network_, DType::kF32, is_conv_weight)),
        pixels_(tensors_.random({largest.n, largest.h, largest.w, kChannels}, largest.dtype)),
        y_(tensors_.zeros({largest.n, kClasses}, largest.dtype)),
        dy_(tensors_.random(y_.shape, largest.dtype, kLossScale)) {}

  const Plan& plan_for(const InputShape& input, ShapesTimes& times) {
    const std::pair size{input.h, input.w};
    if (!plans_.contains(size)) {
      wait();  // Or steps that are still running would count as planning.
      const train::Stopwatch stopwatch;
      plans_.emplace(size,
                     device_.context.plan(
                         network_, input,
                         {.input_gradient = false, .frozen_bn_gradients = false, .single_backward = true}));
      (plans_.size() == 1 ? times.first_plan : times.other_plans) += stopwatch.seconds();
    }
    return plans_.at(size);
  }

  void step(const Plan& plan) {
    grow(saved_, plan.saved_bytes());
    grow(workspace_, plan.workspace_bytes());
    const TensorView x{pixels_.data, pixels_.dtype, plan.input_shape()};
    const twinfuse::Stream stream = device_.queue->stream();
    plan.forward({.x = x,
                  .y = y_,
                  .parameters = parameters_,
                  .saved = saved_,
                  .workspace = workspace_,
                  .stream = stream});
    plan.backward({.x = x,
                   .y = y_,
                   .dy = dy_,
                   .parameters = parameters_,
                   .gradients = gradients_,
                   .saved = saved_,
                   .workspace = workspace_,
                   .stream = stream});
  }

  void wait() const { device_.context.synchronize(device_.queue->stream()); }

  void require_computed() const { tensors_.require_computed("the stem's gradient", gradients_.front()); }

 private:
  void grow(Buffer& buffer, std::size_t bytes) {
    if (bytes <= buffer.bytes()) return;
    wait();
    buffer = {};
    buffer = device_.context.allocate(bytes);
  }

  const train::Device& device_;
  twinfuse::Layer network_ = frozen_resnet50();
  Tensors tensors_;
  std::vector<TensorView> parameters_, gradients_;
  TensorView pixels_, y_, dy_;
  std::map<std::pair<std::int64_t, std::int64_t>, Plan> plans_;
  Buffer saved_, workspace_;
};

}  // namespace

ShapesTimes time_changing_shapes(const train::Device& device, std::span<const InputShape> steps,
                                 std::ostream* explain) {
  Stepper stepper(device,
                  *std::ranges::max_element(steps, {}, [](const InputShape& in) { return in.h * in.w; }));
  ShapesTimes times;
  const train::Stopwatch stopwatch;
  for (const InputShape& input : steps) stepper.step(stepper.plan_for(input, times));
  stepper.wait();
  times.total = stopwatch.seconds();
  times.steps = times.total - times.first_plan - times.other_plans;
  if (explain != nullptr) *explain << stepper.plan_for(steps.front(), times).report() << "\n";
  stepper.require_computed();
  return times;
}

}  // namespace bench
