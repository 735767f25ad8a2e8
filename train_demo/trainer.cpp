#include "train_demo/trainer.hpp"

#include <algorithm>

#include "train_demo/errors.hpp"
#include "train_demo/scratch.hpp"

namespace train {

Trainer::Trainer(const Device& device, const twinfuse::Layer& network, const TrainerOptions& options,
                 const Initialization& initialization)
    : device_(device),
      network_(network),
      options_(options),
      scaling_(options.input.dtype == twinfuse::DType::kF16 ? kDynamicScaling : LossScaling{}),
      parameters_(device, network, options.input.dtype, initialization, options.decay) {
  if (options.reducer != nullptr) buckets_.emplace(parameters_.gradients(), *options.reducer);
  make_plans();

  images_ = allocate_activations(device, plan(), plan().input_shape());
  logits_ = allocate_activations(device, plan(), plan().output_shape());
  logits_gradient_ = allocate_activations(device, plan(), plan().output_shape());
  labels_ = device.allocate<std::int32_t>(options.input.n);
  losses_ = device.allocate<float>(options.input.n);
  StepState state = options.resumed.value_or(StepState{.loss_scale = 0});
  state.learning_rate = options.schedule.at(state.step);
  state.loss_scale = state.loss_scale == 0 ? scaling_.initial
                                           : std::clamp(state.loss_scale, scaling_.lowest, scaling_.highest);
  state_ = device.upload<StepState>({state});
  batch_ = {.dtype = options.input.dtype,
            .size = static_cast<int>(options.input.n),
            .classes = static_cast<int>(plan().output_shape().back()),
            .images = images_.data(),
            .labels = data_of<std::int32_t>(labels_),
            .logits = logits_.data(),
            .logits_gradient = logits_gradient_.data(),
            .losses = data_of<float>(losses_),
            .ranks = options.ranks,
            .label_smoothing = options.label_smoothing};
}

void Trainer::make_plans() {
  const twinfuse::Context& context = device_.context;
  // The old graph and scratch go first, to leave room for tuning.
  context.synchronize(device_.queue->stream());
  plans_.reset();

  twinfuse::PlanOptions planning{
      .input_gradient = false, .single_backward = true, .overlap_weight_gradients = options_.overlap};
  if (options_.reducer != nullptr && options_.synchronize_bn) {
    planning.all_reduce = [reducer = options_.reducer](double* values, std::size_t count, twinfuse::Stream) {
      reducer->sum(values, count);
    };
  }
  Plans& plans = plans_.emplace(Plans{context.plan(network_, options_.input, planning)});
  std::size_t bytes = scratch_bytes(plans.training);
  if (options_.test) {
    plans.evaluation.emplace(device_, network_, options_.input, *options_.test, parameters_.values());
    bytes = std::max(bytes, scratch_bytes(plans.evaluation->plan()));
  }
  plans.scratch = device_.allocate<std::byte>(bytes);
}

twinfuse::ForwardArgs Trainer::forward_args(bool check) const {
  return {.x = images_view(),
          .y = logits_view(batch_.logits),
          .parameters = parameters_.values(),
          .saved = saved_in(plans_->scratch, plan()),
          .workspace = workspace_in(plans_->scratch, plan()),
          .stream = device_.queue->stream(),
          .check = check};
}

twinfuse::BackwardArgs Trainer::backward_args(bool check) const {
  return {.x = images_view(),
          .y = logits_view(batch_.logits),
          .dy = logits_view(batch_.logits_gradient),
          .parameters = parameters_.values(),
          .gradients = parameters_.gradients(),
          .saved = saved_in(plans_->scratch, plan()),
          .workspace = workspace_in(plans_->scratch, plan()),
          .stream = device_.queue->stream(),
          .check = check};
}

// The whole of a step. What changes between steps is in the StepState on the device, not in these calls.
void Trainer::queue_step(bool check) {
  const Kernels& kernels = *device_.kernels;
  auto* const step_state = data_of<StepState>(state_);

  if (options_.training) kernels.gather(*options_.training, batch_, step_state);
  plan().forward(forward_args(check));
  kernels.cross_entropy(batch_, step_state);
  twinfuse::BackwardArgs backward = backward_args(check);
  if (buckets_) {
    options_.reducer->start_sum(batch_.losses, batch_.size, twinfuse::DType::kF32);
    buckets_->begin_pass();
    backward.on_gradient = [this](std::size_t position) { buckets_->on_gradient(position); };
  }
  plan().backward(backward);
  if (buckets_) options_.reducer->finish_sums();  // So an overflow on one rank makes all skip the step.
  kernels.find_overflow(parameters_.flat(), step_state);
  kernels.update(parameters_.flat(), step_state);
  kernels.finish_step(batch_, options_.schedule, scaling_, step_state);
}

void Trainer::step() {
  // A check allocates and synchronizes, and a first run may load kernels. Neither can be captured.
  const bool check =
      device_.context.check_due((options_.resumed ? options_.resumed->step : 0) + counts_.finished);
  if (check || !plans_->has_run) return step_uncaptured(check);

  if (!plans_->replay) plans_->replay = device_.queue->capture([this] { queue_step(false); });
  if (!plans_->replay) return step_uncaptured(false);  // The CPU has no graphs.
  plans_->replay();
  ++counts_.replayed;
  ++counts_.finished;
}

void Trainer::step_uncaptured(bool check) {
  if (check) ++counts_.checked;
  queue_step(check);
  ++counts_.finished;
  plans_->has_run = true;
  if (!check) return;
  // The check may have banned something that a plan runs. NCCL needs all ranks to capture at the same step.
  if (options_.on_any_rank(plan().outdated() ||
                           (plans_->evaluation && plans_->evaluation->plan().outdated())))
    make_plans();
}

void Trainer::load(const Feed& feed) { device_.kernels->gather(feed, batch_, data_of<StepState>(state_)); }

std::vector<float> Trainer::logits(const Images& images) const {
  return plans_->evaluation.value().logits(images, plans_->scratch);
}

twinfuse::Profile Trainer::profile() const {
  return twinfuse::profile(plan(), forward_args(false), backward_args(false));
}

StepState Trainer::state() const { return device_.read<StepState>(state_.data(), 1).front(); }

twinfuse::TensorView Trainer::images_view() const {
  return {batch_.images, batch_.dtype, plan().input_shape()};
}

twinfuse::TensorView Trainer::logits_view(void* data) const {
  return {data, batch_.dtype, plan().output_shape()};
}

void require_not_diverged(const StepState& state) {
  if (state.diverged_step == 0) return;
  fail("Training diverged: the loss or its gradients were not finite at step ", state.diverged_step,
       ". A lower learning rate may help.");
}

}  // namespace train
