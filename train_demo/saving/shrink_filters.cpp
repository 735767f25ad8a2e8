#include "train_demo/saving/shrink_filters.hpp"

#include <cmath>
#include <numeric>
#include <span>

namespace train {
namespace {

// "layer1.0.conv2.weight" gives "layer1.0.bn2.", and "...downsample.0.weight" gives "...downsample.1.".
// ResNet-D's stem is numbered too.
std::string batch_norm_after(std::string conv) {
  conv.erase(conv.rfind("weight"));
  if (conv == "conv1.6.") return "bn1.";
  if (conv[conv.size() - 3] == '.') {
    ++conv[conv.size() - 2];
    return conv;
  }
  return conv.replace(conv.rfind("conv"), 4, "bn");
}

void store(const std::vector<double>& values, twinfuse::HostTensor& tensor) {
  tensor = twinfuse::HostTensor::from_values(values, tensor.shape, twinfuse::DType::kF32);
}

std::int64_t shrink(twinfuse::HostTensor& weight, twinfuse::HostTensor& mean,
                    twinfuse::HostTensor& variance) {
  std::vector<double> weights = weight.values(), means = mean.values(), variances = variance.values();
  const std::size_t size = weights.size() / means.size();
  // What torchvision's initialization, He's by fan-out, gives on average.
  const double new_square = 2.0 * static_cast<double>(weight.shape[1]) / static_cast<double>(weight.shape[0]);
  std::int64_t shortened = 0;
  for (std::size_t k = 0; k < means.size(); ++k) {
    const std::span filter = std::span(weights).subspan(k * size, size);
    const double square = std::inner_product(filter.begin(), filter.end(), filter.begin(), 0.0);
    if (square <= new_square) continue;
    const double scale = std::sqrt(new_square / square);
    for (double& value : filter) value *= scale;
    means[k] *= scale;
    variances[k] *= scale * scale;
    ++shortened;
  }
  store(weights, weight);
  store(means, mean);
  store(variances, variance);
  return shortened;
}

}  // namespace

std::int64_t shrink_filters(Tensors& tensors) {
  std::int64_t shortened = 0;
  for (auto& [name, tensor] : tensors) {
    if (tensor.shape.size() != 4) continue;
    const std::string norm = batch_norm_after(name);
    shortened += shrink(tensor, tensors.at(norm + "running_mean"), tensors.at(norm + "running_var"));
  }
  return shortened;
}

}  // namespace train
