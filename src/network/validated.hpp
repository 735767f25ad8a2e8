// From the public options to what primitives hold. Each throws a sentence that names the option.
#pragma once

#include "network/primitives.hpp"

namespace twinfuse::core {

inline constexpr std::int64_t kMaxChannels = 1 << 20, kMaxWindow = 1 << 12;

std::int64_t in_range(std::int64_t value, std::int64_t low, std::int64_t high, std::string_view option);
Size2 sides_in_range(Size2 value, std::int64_t low, std::int64_t high, std::string_view option);
std::int64_t channel_count(std::int64_t value, std::string_view option);
// `options` names them all, in words.
double finite_alpha(double value, std::string_view options);

Geometry valid_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation = 1);
// A stride of zero is the kernel's size.
Geometry pooling_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation = 1);
Geometry max_pooling_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation = 1);
Geometry filter_window(Geometry window, std::int64_t in_channels, std::int64_t out_channels,
                       std::int64_t groups);
Conv linear_conv(std::int64_t in_features, std::int64_t out_features, bool bias);

BnOptions valid_norm(const BnOptions& bn);
ActivationStage valid_activation(Activation function, double slope);

}  // namespace twinfuse::core
