#include "train_demo/classifier.hpp"

#include <algorithm>
#include <cmath>

#include "train_demo/half.hpp"
#include "train_demo/scratch.hpp"

namespace train {

Classifier::Classifier(const Device& device, const twinfuse::Layer& network,
                       const twinfuse::InputShape& input, const Normalization& normalization,
                       std::span<const twinfuse::TensorView> parameters)
    : device_(device),
      plan_(device.context.plan(network.with_mode(twinfuse::Mode::kEval), input, {.input_gradient = false})),
      parameters_(parameters),
      bytes_(device, input.n,
             {static_cast<int>(input.h), static_cast<int>(input.w), static_cast<int>(network.in_channels())},
             normalization),
      images_(allocate_activations(device, plan_, plan_.input_shape())),
      labels_(device.allocate<std::int32_t>(input.n)),
      logits_(allocate_activations(device, plan_, plan_.output_shape())),
      state_(device.allocate<StepState>(1)) {}

std::vector<float> Classifier::logits(const Images& images, const twinfuse::Buffer& scratch) const {
  const twinfuse::DType dtype = plan_.dtype();
  const twinfuse::Stream stream = device_.queue->stream();
  bytes_.write(device_.context, images, 0, stream);
  // A short batch is filled up, which saves planning its shape. In eval mode no row affects another.
  Feed feed = bytes_.feed();
  const Batch batch{.dtype = dtype,
                    .size = static_cast<int>(feed.count),
                    .images = images_.data(),
                    .labels = data_of<std::int32_t>(labels_)};
  feed.count = images.count();
  device_.kernels->gather(feed, batch, data_of<StepState>(state_));
  plan_.forward({.x = {images_.data(), dtype, plan_.input_shape()},
                 .y = {logits_.data(), dtype, plan_.output_shape()},
                 .parameters = parameters_,
                 .saved = saved_in(scratch, plan_),
                 .workspace = workspace_in(scratch, plan_),
                 .stream = stream});
  return with_host_type(dtype, [&]<class T>(T) {
    const std::vector<T> values =
        device_.read<T>(logits_.data(), images.count() * plan_.output_shape().back());
    return std::vector<float>(values.begin(), values.end());
  });
}

std::size_t predicted_class(std::span<const float> logits) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) return logits.size();
  return std::ranges::max_element(logits) - logits.begin();
}

}  // namespace train
