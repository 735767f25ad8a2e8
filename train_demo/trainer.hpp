// A network in training: its plans, its memory and its step.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "train_demo/classifier.hpp"
#include "train_demo/parameters.hpp"
#include "train_demo/ranks/buckets.hpp"
#include "twinfuse/profile.hpp"

namespace train {

struct TrainerOptions {
  twinfuse::InputShape input = {};
  Schedule schedule = {};
  WeightDecay decay = {};
  float label_smoothing = 0;
  // Each step gathers its batch from here. Without it, every step uses the batch that load() left.
  std::optional<Feed> training = std::nullopt;
  std::optional<Normalization> test = std::nullopt;  // For logits().
  bool overlap = true;                              // Of weight gradients with the rest of the backward pass.
  std::optional<StepState> resumed = std::nullopt;  // A loss scale of zero stands for the type's initial one.
  // For one of several ranks.
  Reducer* reducer = nullptr;
  int ranks = 1;
  bool synchronize_bn = false;
  // Whether any rank passes true. All call it after each checked step.
  std::function<bool(bool)> on_any_rank = [](bool own) { return own; };
};

// Of this process, so without the steps before a resume.
struct StepCounts {
  std::int64_t finished = 0;
  std::int64_t checked = 0;  // Includes a step that a mismatch stopped.
  std::int64_t replayed = 0;
};

class Trainer {
 public:
  // Plans, which may take a while. The device, the reducer and the feed's memory must outlive the trainer.
  Trainer(const Device& device, const twinfuse::Layer& network, const TrainerOptions& options,
          const Initialization& initialization);

  // Queues the next step. It is a replay of one CUDA graph, unless a check is due or the plan is new.
  void step();
  // Queues the next step call by call.
  void step_uncaptured(bool check);
  void load(const Feed& feed);
  // [count, classes], with the running statistics, for at most one batch.
  std::vector<float> logits(const Images& images) const;
  // Of the plan's two calls in a step, on what the last steps left in memory. Training can go on unchanged.
  twinfuse::Profile profile() const;

  // Waits for the queued steps.
  StepState state() const;
  const StepCounts& counts() const { return counts_; }
  const Parameters& parameters() const { return parameters_; }
  const twinfuse::Plan& plan() const { return plans_->training; }

 private:
  struct Plans {
    twinfuse::Plan training;
    std::optional<Classifier> evaluation = std::nullopt;
    // Nothing in it outlasts a step or a test batch, so both plans use the same memory.
    twinfuse::Buffer scratch = {};
    bool has_run = false;
    Queue::Work replay = {};
  };

  void make_plans();
  twinfuse::ForwardArgs forward_args(bool check) const;
  twinfuse::BackwardArgs backward_args(bool check) const;
  void queue_step(bool check);
  twinfuse::TensorView images_view() const;
  twinfuse::TensorView logits_view(void* data) const;

  const Device& device_;
  twinfuse::Layer network_;
  TrainerOptions options_;
  LossScaling scaling_;
  Parameters parameters_;
  twinfuse::Buffer images_, labels_, logits_, logits_gradient_, losses_, state_;
  Batch batch_;
  std::optional<GradientBuckets> buckets_;
  std::optional<Plans> plans_;
  StepCounts counts_;
};

// Fails the run if the state says that training has diverged.
void require_not_diverged(const StepState& state);

}  // namespace train
