#include "twinfuse/fold.hpp"

#include <cmath>

#include "api/impl.hpp"
#include "base/text.hpp"
#include "network/builders.hpp"

namespace twinfuse {
namespace {

// Moves the caller's views, of any floating type and layout, to and from dense f64 on the host.
class Transfer {
 public:
  Transfer(core::Device& device, Stream stream) : device_(device), stream_(stream) {}

  TensorView checked(const ParameterInfo& info, const TensorView& view, bool written) const {
    return layers::checked_view({info.name, {nullptr, DType::kF64, info.shape}, false}, view, written,
                                device_);
  }

  std::vector<double> read(const TensorView& view) const {
    std::vector<double> values(element_count(view.shape));
    const Buffer dense = device_.allocate(values.size() * sizeof(double));
    device_.convert(layers::conversion(view, {dense.data(), DType::kF64, view.shape}), stream_);
    device_.copy(values.data(), dense.data(), dense.bytes(), stream_);
    return values;
  }

  void write(const std::vector<double>& values, const TensorView& view) const {
    const Buffer dense = device_.allocate(values.size() * sizeof(double));
    device_.copy(dense.data(), values.data(), dense.bytes(), stream_);
    device_.convert(layers::conversion({dense.data(), DType::kF64, view.shape}, view), stream_);
    device_.synchronize(stream_);
  }

 private:
  core::Device& device_;
  Stream stream_;
};

void require_fit(const std::vector<double>& values, const ParameterInfo& info, DType dtype) {
  const std::size_t per_channel = values.size() / info.shape[0];
  for (std::size_t i = 0; i < values.size(); ++i) {
    core::require(core::is_finite(core::round_to(dtype, values[i])), "The folded ", info.name, " would hold ",
                  values[i], " in output channel ", i / per_channel, ", which is not finite in ",
                  to_string(dtype),
                  ". Keep the ConvBn and run it in eval mode, where the scale stays in f32.");
  }
}

}  // namespace

Layer fold(const Context& context, const Layer& conv_bn, std::span<const TensorView> parameters,
           const TensorView& weight, const TensorView& bias, Stream stream) {
  Layer result = core::folded(conv_bn);
  const core::Network& network = conv_bn.network();
  const double eps = network.all<core::BatchNormalize>(network.blocks().front()).front().options.eps;
  const std::vector<ParameterInfo> from = conv_bn.parameters(), to = result.parameters();
  core::require(parameters.size() == from.size(), "The call has ", parameters.size(),
                " parameters, but the layer has ", from.size(), ", running statistics included.");
  core::Device& device = *context.impl().platform.device;
  const core::Device::Scope scope(device);
  const Transfer transfer(device, stream);
  const TensorView weight_view = transfer.checked(to[0], weight, true),
                   bias_view = transfer.checked(to[1], bias, true);

  using enum ParameterKind;
  std::map<ParameterKind, std::vector<double>> values;
  for (std::size_t i = 0; i < from.size(); ++i)
    values[from[i].kind] = transfer.read(transfer.checked(from[i], parameters[i], false));
  std::vector<double>&weights = values[kConvWeight], &biases = values[kBias];
  biases.resize(values[kBnBias].size());
  const std::size_t per_channel = weights.size() / biases.size();
  for (std::size_t k = 0; k < biases.size(); ++k) {
    const double scale = values[kBnWeight][k] / std::sqrt(values[kRunningVar][k] + eps);
    for (std::size_t i = 0; i < per_channel; ++i) weights[k * per_channel + i] *= scale;
    biases[k] = (biases[k] - values[kRunningMean][k]) * scale + values[kBnBias][k];
  }
  require_fit(weights, to[0], weight.dtype);
  require_fit(biases, to[1], bias.dtype);
  transfer.write(weights, weight_view);
  transfer.write(biases, bias_view);
  return result;
}

}  // namespace twinfuse
