// The parts of a step that are the trainer's own. Every pointer is to memory of the device that runs them.
#pragma once

#include <cstdint>
#include <memory>

#include "train_demo/step_math.hpp"
#include "twinfuse/tensor.hpp"

namespace train {

struct Batch {
  twinfuse::DType dtype = twinfuse::DType::kF32;  // Of the images, the logits and their gradient.
  int size = 0;
  int classes = 0;
  void* images = nullptr;           // [size, H, W, C]
  std::int32_t* labels = nullptr;   // [size]
  void* logits = nullptr;           // [size, classes]
  void* logits_gradient = nullptr;  // [size, classes]
  float* losses = nullptr;          // [size]
  int ranks = 1;                    // The loss is the mean over that many such batches.
  float label_smoothing = 0;
};

// All trainable parameters as one array. The first `narrow_count` also have a 16-bit copy, and their
// gradients are 16-bit. Both counts are multiples of kAlignment.
struct FlatParameters {
  static constexpr std::int64_t kAlignment = 128;  // 256 bytes of a 16-bit type.

  twinfuse::DType narrow_dtype = twinfuse::DType::kF32;
  std::int64_t count = 0;
  std::int64_t narrow_count = 0;
  float* weights = nullptr;          // [count]
  float* velocities = nullptr;       // [count]
  void* narrow_weights = nullptr;    // [narrow_count]
  void* narrow_gradients = nullptr;  // [narrow_count]
  float* wide_gradients = nullptr;   // [count - narrow_count]
  float weight_decay = kWeightDecay;
  const std::uint8_t* spared = nullptr;  // [count / kAlignment], or null. Set where the weights do not decay.

  TRAIN_PORTABLE float decay_at(std::int64_t i) const {
    return spared != nullptr && spared[i / kAlignment] != 0 ? 0 : weight_decay;
  }
};

// On a GPU each call is one launch. None allocates, waits, or depends on the order in which threads run.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Fills the batch's images and labels.
  virtual void gather(const Feed& feed, const Batch& batch, const StepState* state) const = 0;
  // Writes each row's softmax cross-entropy, and the gradient of their mean times the loss scale.
  virtual void cross_entropy(const Batch& batch, const StepState* state) const = 0;
  // Sets state->overflow if any gradient is not finite.
  virtual void find_overflow(const FlatParameters& parameters, StepState* state) const = 0;
  // Unscales the gradients and takes an SGD step, unless one overflowed.
  virtual void update(const FlatParameters& parameters, const StepState* state) const = 0;
  // Averages the losses, which by now are summed over the ranks, and advances the state.
  virtual void finish_step(const Batch& batch, const Schedule& schedule, const LossScaling& scaling,
                           StepState* state) const = 0;
};

std::unique_ptr<Kernels> make_host_kernels();
// Only in a build with CUDA.
std::unique_ptr<Kernels> make_cuda_kernels(twinfuse::Stream stream);

}  // namespace train
