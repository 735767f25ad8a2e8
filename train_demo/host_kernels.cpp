#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "train_demo/half.hpp"
#include "train_demo/kernels.hpp"

namespace train {
namespace {

template <class T>
float gradient_at(const FlatParameters& flat, std::int64_t i) {
  return i < flat.narrow_count ? static_cast<float>(static_cast<const T*>(flat.narrow_gradients)[i])
                               : flat.wide_gradients[i - flat.narrow_count];
}

class HostKernels final : public Kernels {
 public:
  void gather(const Feed& feed, const Batch& batch, const StepState* state) const override {
    with_host_type(batch.dtype, [&]<class T>(T) {
      T* out = static_cast<T*>(batch.images);
      for (int slot = 0; slot < batch.size; ++slot) {
        const Sample sample = pick_sample(feed, state->step, batch.size, slot);
        batch.labels[slot] = feed.labels[sample.image];
        for (int i = 0; i < feed.shape.elements(); ++i) *out++ = T(sample_value(feed, sample, i));
      }
    });
  }

  void cross_entropy(const Batch& batch, const StepState* state) const override {
    with_host_type(batch.dtype, [&]<class T>(T) {
      const T* in = static_cast<const T*>(batch.logits);
      T* out = static_cast<T*>(batch.logits_gradient);
      const float factor = state->loss_scale / static_cast<float>(batch.size * batch.ranks);
      std::vector<float> logits(batch.classes);
      for (int row = 0; row < batch.size; ++row) {
        for (float& logit : logits) logit = static_cast<float>(*in++);
        const float top = std::ranges::max(logits);
        float sum = 0, mean = 0;
        for (const float logit : logits) {
          sum += std::exp(logit - top);
          mean += (logit - top) / static_cast<float>(batch.classes);
        }
        const int label = batch.labels[row];
        batch.losses[row] = smoothed_loss(sum, logits[label] - top, mean, batch.label_smoothing);
        for (int c = 0; c < batch.classes; ++c) {
          *out++ =
              T((std::exp(logits[c] - top) / sum - target(c == label, batch.label_smoothing, batch.classes)) *
                factor);
        }
      }
    });
  }

  void find_overflow(const FlatParameters& flat, StepState* state) const override {
    with_host_type(flat.narrow_dtype, [&]<class T>(T) {
      for (std::int64_t i = 0; i < flat.count; ++i) {
        if (!is_finite(gradient_at<T>(flat, i))) state->overflow = 1;
      }
    });
  }

  void update(const FlatParameters& flat, const StepState* state) const override {
    if (state->overflow != 0) return;
    with_host_type(flat.narrow_dtype, [&]<class T>(T) {
      const float unscale = 1 / state->loss_scale;
      for (std::int64_t i = 0; i < flat.count; ++i) {
        sgd_update(flat.weights[i], flat.velocities[i], gradient_at<T>(flat, i) * unscale,
                   state->learning_rate, flat.decay_at(i));
        if (i < flat.narrow_count) static_cast<T*>(flat.narrow_weights)[i] = T(flat.weights[i]);
      }
    });
  }

  void finish_step(const Batch& batch, const Schedule& schedule, const LossScaling& scaling,
                   StepState* state) const override {
    const double sum = std::accumulate(batch.losses, batch.losses + batch.size, 0.0);
    advance(*state, static_cast<float>(sum / batch.size / batch.ranks), schedule, scaling);
  }
};

}  // namespace

std::unique_ptr<Kernels> make_host_kernels() { return std::make_unique<HostKernels>(); }

}  // namespace train
