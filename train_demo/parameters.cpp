#include "train_demo/parameters.hpp"

#include <cstring>

#include "train_demo/half.hpp"

namespace train {
namespace {

using twinfuse::DType;
using twinfuse::ParameterInfo;

// In the order in which they lie in the master weights.
enum class Section { kNarrow, kWide, kStatistics };

Section section_of(const ParameterInfo& info, DType dtype) {
  if (!info.trainable()) return Section::kStatistics;
  return info.follows_activations() && dtype != DType::kF32 ? Section::kNarrow : Section::kWide;
}

// Calls `visit` with each element's position in PyTorch's layout and in ours, which differ as KCRS and KRSC.
template <class Visit>
void for_each_element(const ParameterInfo& info, const Visit& visit) {
  const bool conv = info.kind == twinfuse::ParameterKind::kConvWeight;
  const std::int64_t channels = conv ? info.shape[1] : 1, taps = conv ? info.shape[2] * info.shape[3] : 1;
  const std::int64_t count = twinfuse::element_count(info.shape);
  for (std::int64_t theirs = 0, filter = 0; filter < count; filter += channels * taps) {
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (std::int64_t tap = 0; tap < taps; ++tap) visit(theirs++, filter + tap * channels + channel);
    }
  }
}

void copy_if_given(const Tensors& given, const std::string& name, const ParameterInfo& info, float* ours) {
  const auto found = given.find(name);
  if (found == given.end()) return;
  const std::vector<double> values = found->second.values();
  for_each_element(info,
                   [&](std::int64_t from, std::int64_t to) { ours[to] = static_cast<float>(values[from]); });
}

twinfuse::HostTensor to_tensor(const ParameterInfo& info, const float* ours) {
  twinfuse::HostTensor tensor{DType::kF32, info.shape};
  tensor.bytes.resize(twinfuse::element_count(info.shape) * sizeof(float));
  for_each_element(info, [&](std::int64_t to, std::int64_t from) {
    std::memcpy(&tensor.bytes[to * sizeof(float)], &ours[from], sizeof(float));
  });
  return tensor;
}

std::vector<float> initial_values(const ParameterInfo& info, const Initialization& initialization) {
  std::vector<float> values = info.initial_values(initialization.seed);
  const Model& model = initialization.model;
  if (model.is_last_gamma(info.name)) values.assign(values.size(), model.last_gamma);
  copy_if_given(initialization.given, info.name, info, values.data());
  return values;
}

}  // namespace

Parameters::Parameters(const Device& device, const twinfuse::Layer& network, DType dtype,
                       const Initialization& initialization, const WeightDecay& decay)
    : infos_(network.parameters()), offsets_(infos_.size()) {
  // Each tensor is padded with zeros, which SGD leaves at zero.
  std::vector<float> initial;
  std::vector<std::uint8_t> spared;
  const auto append = [&](Section section) {
    constexpr std::int64_t kAlignment = FlatParameters::kAlignment;
    for (std::size_t i = 0; i < infos_.size(); ++i) {
      if (section_of(infos_[i], dtype) != section) continue;
      offsets_[i] = std::ssize(initial);
      const std::vector<float> values = initial_values(infos_[i], initialization);
      initial.insert(initial.end(), values.begin(), values.end());
      initial.resize((initial.size() + kAlignment - 1) / kAlignment * kAlignment);
      spared.resize(initial.size() / kAlignment, infos_[i].shape.size() == 1 ? 1 : 0);
    }
    return std::ssize(initial);
  };
  const std::int64_t narrow_count = append(Section::kNarrow);
  const std::int64_t count = append(Section::kWide);
  append(Section::kStatistics);
  std::vector<float> momentum(count);
  for (std::size_t i = 0; i < infos_.size(); ++i) {
    if (!infos_[i].trainable()) continue;
    copy_if_given(initialization.given, kMomentumPrefix + infos_[i].name, infos_[i], &momentum[offsets_[i]]);
  }

  weights_ = device.upload(initial);
  velocities_ = device.upload(momentum);
  narrow_gradients_ = device.allocate<std::uint16_t>(narrow_count);
  wide_gradients_ = device.allocate<float>(count - narrow_count);
  narrow_weights_ = with_host_type(dtype, [&]<class T>(T) {
    return device.upload(std::vector<T>(initial.begin(), initial.begin() + narrow_count));
  });
  if (decay.spares_norms_and_biases) spared_ = device.upload(spared);
  flat_ = {.narrow_dtype = dtype,
           .count = count,
           .narrow_count = narrow_count,
           .weights = data_of<float>(weights_),
           .velocities = data_of<float>(velocities_),
           .narrow_weights = narrow_weights_.data(),
           .narrow_gradients = narrow_gradients_.data(),
           .wide_gradients = data_of<float>(wide_gradients_),
           .weight_decay = decay.rate,
           .spared = data_of<std::uint8_t>(spared_)};

  for (std::size_t i = 0; i < infos_.size(); ++i) {
    const ParameterInfo& info = infos_[i];
    if (section_of(info, dtype) == Section::kNarrow) {
      values_.push_back(info.view(data_of<std::uint16_t>(narrow_weights_) + offsets_[i], dtype));
      gradients_.push_back(info.view(data_of<std::uint16_t>(narrow_gradients_) + offsets_[i], dtype));
    } else {
      values_.push_back(info.view(flat_.weights + offsets_[i]));
      gradients_.push_back(info.trainable() ? info.view(flat_.wide_gradients + (offsets_[i] - narrow_count))
                                            : twinfuse::TensorView{});
    }
  }
}

twinfuse::BufferView Parameters::statistics() const {
  return {flat_.weights + flat_.count, weights_.bytes() - flat_.count * sizeof(float)};
}

Tensors Parameters::to_tensors(const Device& device) const {
  const std::vector<float> weights = device.read<float>(flat_.weights, weights_.bytes() / sizeof(float));
  const std::vector<float> momentum = device.read<float>(flat_.velocities, flat_.count);
  Tensors tensors;
  for (std::size_t i = 0; i < infos_.size(); ++i) {
    const ParameterInfo& info = infos_[i];
    tensors[info.name] = to_tensor(info, &weights[offsets_[i]]);
    if (info.trainable()) tensors[kMomentumPrefix + info.name] = to_tensor(info, &momentum[offsets_[i]]);
  }
  return tensors;
}

}  // namespace train
