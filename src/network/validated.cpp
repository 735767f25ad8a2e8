#include "network/validated.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse::core {

std::int64_t in_range(std::int64_t value, std::int64_t low, std::int64_t high, std::string_view option) {
  require(value >= low && value <= high, "The option ", option, " is ", value, "; it must be from ", low,
          " to ", high, ".");
  return value;
}

Size2 sides_in_range(Size2 value, std::int64_t low, std::int64_t high, std::string_view option) {
  for (const int side : {value.h, value.w}) in_range(side, low, high, option);
  return value;
}

std::int64_t channel_count(std::int64_t value, std::string_view option) {
  return in_range(value, 1, kMaxChannels, option);
}

double finite_alpha(double value, std::string_view options) {
  require(std::abs(value) <= largest(DType::kF32), "An alpha is ", value, "; ", options,
          " must be finite in f32.");
  return value;
}

Geometry valid_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation) {
  sides_in_range(kernel, 1, kMaxWindow, "kernel");
  sides_in_range(stride, 1, kMaxWindow, "stride");
  sides_in_range(dilation, 1, kMaxWindow, "dilation");
  for (const std::int64_t value : {padding.top, padding.bottom, padding.left, padding.right})
    in_range(value, 0, kMaxWindow, "padding");
  return {.r = kernel.h,
          .s = kernel.w,
          .stride_h = stride.h,
          .stride_w = stride.w,
          .pad_top = padding.top,
          .pad_bottom = padding.bottom,
          .pad_left = padding.left,
          .pad_right = padding.right,
          .dilation_h = dilation.h,
          .dilation_w = dilation.w};
}

Geometry pooling_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation) {
  const Geometry g =
      valid_window(kernel, stride.h != 0 || stride.w != 0 ? stride : kernel, padding, dilation);
  require(std::max(g.pad_top, g.pad_bottom) <= g.r / 2 && std::max(g.pad_left, g.pad_right) <= g.s / 2,
          "The padding of a ", g.r, "x", g.s, " pooling window may be at most half of it.");
  return g;
}

Geometry max_pooling_window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation) {
  const Geometry g = pooling_window(kernel, stride, padding, dilation);
  require(g.r * g.s <= 256, "The pooling window is ", g.r, "x", g.s, "; it may have at most 256 elements.");
  return g;
}

Geometry filter_window(Geometry window, std::int64_t in_channels, std::int64_t out_channels,
                       std::int64_t groups) {
  window.c = channel_count(in_channels, "in_channels");
  window.k = channel_count(out_channels, "out_channels");
  window.groups = channel_count(groups, "groups");
  require(window.c % groups == 0 && window.k % groups == 0, "The option groups is ", groups,
          "; it must divide both the ", window.c, " input and the ", window.k, " output channels.");
  const Shape shape{window.k, window.c / groups, window.r, window.s};
  require(element_count(shape) < std::int64_t{1} << 31, "A weight of shape ", shape_text(shape),
          " is over the limit of 2^31 - 1 elements.");
  return window;
}

Conv linear_conv(std::int64_t in_features, std::int64_t out_features, bool bias) {
  channel_count(in_features, "in_features");
  return {.window = filter_window({}, in_features, channel_count(out_features, "out_features"), 1),
          .bias = bias,
          .linear = true};
}

BnOptions valid_norm(const BnOptions& bn) {
  require(bn.eps > 0 && is_finite(bn.eps), "The option eps is ", bn.eps, "; it must be above 0.");
  require(bn.momentum >= 0 && bn.momentum <= 1, "The option momentum is ", bn.momentum,
          "; it must be from 0 to 1.");
  return bn;
}

ActivationStage valid_activation(Activation function, double slope) {
  const auto number = static_cast<int>(function);
  require(number >= 0 && number < kActivationCount, "The option activation is ", number,
          ", which is no Activation.");
  const bool leaks = function == Activation::kLeakyRelu;
  require(leaks || slope == kDefaultSlope, "The option slope is for leaky_relu, but the activation is ",
          name(function), ".");
  require(std::abs(slope) <= largest(DType::kF16), "The option slope is ", slope,
          "; it must be finite in f16.");
  return {.function = function, .leak = leaks ? slope : 0};
}

}  // namespace twinfuse::core
