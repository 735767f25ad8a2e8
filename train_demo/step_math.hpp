// The arithmetic of a training step that the host and the CUDA kernels share.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TRAIN_PORTABLE __host__ __device__ inline
#else
#define TRAIN_PORTABLE inline
#endif

namespace train {

TRAIN_PORTABLE bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }

// ---- Random numbers: a hash of counters, so that every device draws the same ones in any order.

enum class Draw : std::uint64_t { kShuffle, kAugment, kNoise, kSplit, kCrop, kStandIn };

// SplitMix64.
TRAIN_PORTABLE std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

TRAIN_PORTABLE std::uint64_t random_bits(std::uint64_t seed, Draw purpose, std::int64_t round,
                                         std::int64_t index) {
  const std::uint64_t key = scramble(scramble(seed) + static_cast<std::uint64_t>(purpose));
  return scramble(scramble(key + static_cast<std::uint64_t>(round)) + static_cast<std::uint64_t>(index));
}

// ---- Batches

struct ImageShape {
  int height = 0;
  int width = 0;
  int channels = 1;

  TRAIN_PORTABLE int elements() const { return height * width * channels; }
};

constexpr int kMaxChannels = 3;

// Maps a byte to (byte - mean) * inverse_std of its channel.
struct Normalization {
  float mean[kMaxChannels] = {};
  float inverse_std[kMaxChannels] = {1, 1, 1};
};

// Where batches come from. The pointers are to device memory.
struct Feed {
  const std::uint8_t* pixels = nullptr;  // [count, H, W, C]
  const std::int32_t* labels = nullptr;  // [count]
  std::int64_t count = 0;
  ImageShape shape = {};
  Normalization normalization = {};
  // [count]. If given, each step takes the next whole batch of it for each rank. If not, the batch has the
  // first images, and repeats the last once the set runs out.
  const std::int32_t* order = nullptr;
  bool augment = false;
  std::uint64_t seed = 0;
  int rank = 0;
  int ranks = 1;
};

// One image of a batch, and how it is moved.
struct Sample {
  std::int64_t image = 0;
  bool flip = false;
  int shift_y = 0;
  int shift_x = 0;
};

constexpr int kMaxShift = 2;

TRAIN_PORTABLE Sample pick_sample(const Feed& feed, std::int64_t step, std::int64_t batch,
                                  std::int64_t slot) {
  slot += feed.rank * batch;
  batch *= feed.ranks;
  Sample sample;
  if (feed.order != nullptr) {
    sample.image = feed.order[step % (feed.count / batch) * batch + slot];
  } else {
    sample.image = slot < feed.count ? slot : feed.count - 1;
  }
  if (feed.augment) {
    constexpr int kShifts = 2 * kMaxShift + 1;
    const std::uint64_t bits = random_bits(feed.seed, Draw::kAugment, step, slot);
    const int choice = static_cast<int>(bits % (2 * kShifts * kShifts));
    sample.shift_x = choice % kShifts - kMaxShift;
    sample.shift_y = choice / kShifts % kShifts - kMaxShift;
    sample.flip = choice >= kShifts * kShifts;
  }
  return sample;
}

// The normalized value at `element` of the moved image, [H, W, C]. What is shifted in is black.
TRAIN_PORTABLE float sample_value(const Feed& feed, const Sample& sample, int element) {
  const ImageShape& shape = feed.shape;
  const int pixel = element / shape.channels;
  const int y = pixel / shape.width - sample.shift_y;
  const int shifted_x = pixel % shape.width - sample.shift_x;
  const int x = sample.flip ? shape.width - 1 - shifted_x : shifted_x;
  const int channel = element % shape.channels;
  float byte = 0;
  if (y >= 0 && y < shape.height && x >= 0 && x < shape.width) {
    const int source = (y * shape.width + x) * shape.channels + channel;
    byte = feed.pixels[sample.image * shape.elements() + source];
  }
  return (byte - feed.normalization.mean[channel]) * feed.normalization.inverse_std[channel];
}

// ---- The loss

// The probability that the loss asks of one class, as PyTorch smooths it.
TRAIN_PORTABLE float target(bool is_label, float smoothing, int classes) {
  return (is_label ? 1 - smoothing : 0.0F) + smoothing / static_cast<float>(classes);
}

// Cross-entropy against those targets. The logits have had their maximum taken off.
TRAIN_PORTABLE float smoothed_loss(float sum_of_exponentials, float label_logit, float mean_logit,
                                   float smoothing) {
  return logf(sum_of_exponentials) -
         (smoothing == 0 ? label_logit : (1 - smoothing) * label_logit + smoothing * mean_logit);
}

// ---- The optimizer

constexpr float kMomentum = 0.9F;
constexpr float kWeightDecay = 5e-4F;

// Nesterov SGD, as PyTorch defines it.
TRAIN_PORTABLE void sgd_update(float& weight, float& velocity, float gradient, float learning_rate,
                               float decay) {
  gradient += decay * weight;
  velocity = kMomentum * velocity + gradient;
  weight -= learning_rate * (gradient + kMomentum * velocity);
}

// The learning rate rises in a straight line to `peak`, and then falls as its kind says.
struct Schedule {
  enum class Kind {
    kTriangle,  // In a straight line to zero.
    kCosine,    // Along half a cosine to zero.
    kStep,      // To a tenth after a third of all steps, and to a hundredth after two thirds.
  };

  double peak = 0;
  std::int64_t steps = 0;  // Zero stays at the peak.
  Kind kind = Kind::kTriangle;
  double rise = 0.2;  // The warm-up's share of the steps; below 1.

  TRAIN_PORTABLE float at(std::int64_t step) const {
    return static_cast<float>(
        steps == 0 ? peak : peak * share(static_cast<double>(step), static_cast<double>(steps)));
  }

 private:
  TRAIN_PORTABLE double share(double step, double all) const {
    if (kind == Kind::kTriangle) {
      // At the middle of the step, so that none is wasted on a rate of zero.
      const double done = (step + 0.5) / all;
      return fmax(0.0, done < rise ? done / rise : (1 - done) / (1 - rise));
    }
    constexpr double kPi = 3.141592653589793;
    const double warm_up = floor(rise * all + 0.5);
    if (step < warm_up) return (step + 1) / warm_up;
    if (kind == Kind::kCosine) return (1 + cos(kPi * (step - warm_up) / fmax(all - warm_up, 1.0))) / 2;
    return 3 * step < all ? 1 : 3 * step < 2 * all ? 0.1 : 0.01;
  }
};

// ---- From one step to the next

// Scales are powers of two, so scaling and unscaling round nothing. The default is a fixed scale of 1.
struct LossScaling {
  float initial = 1;
  float lowest = 1;
  float highest = 1;
  int growth_interval = 1000;  // Steps without an overflow before the scale doubles.
};

constexpr LossScaling kDynamicScaling{.initial = 0x1p16F, .lowest = 0x1p-16F, .highest = 0x1p24F};

// Everything that differs between two steps. It lives on the device, so one captured graph serves them all.
struct StepState {
  std::int64_t step = 0;  // Steps finished, skipped ones included.
  std::int64_t skipped_steps = 0;
  // The first step, counted from 1, whose loss was not finite or whose gradients were not at the lowest
  // scale.
  std::int64_t diverged_step = 0;
  double loss_sum = 0;  // Over all finished steps.
  float loss = 0;       // The last step's mean.
  float learning_rate = 0;
  float loss_scale = 1;
  int good_steps = 0;  // Since the scale last changed.
  int overflow = 0;    // Set within a step if a gradient is not finite.
};

TRAIN_PORTABLE void advance(StepState& state, float loss, const Schedule& schedule,
                            const LossScaling& scaling) {
  ++state.step;
  state.loss = loss;
  state.loss_sum += loss;
  state.learning_rate = schedule.at(state.step);
  const bool hopeless = !is_finite(loss) || (state.overflow != 0 && state.loss_scale <= scaling.lowest);
  if (hopeless && state.diverged_step == 0) state.diverged_step = state.step;

  if (state.overflow != 0) {
    ++state.skipped_steps;
    state.loss_scale = fmaxf(state.loss_scale / 2, scaling.lowest);
    state.good_steps = 0;
    state.overflow = 0;
  } else if (++state.good_steps == scaling.growth_interval) {
    state.loss_scale = fminf(state.loss_scale * 2, scaling.highest);
    state.good_steps = 0;
  }
}

}  // namespace train
